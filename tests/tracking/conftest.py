import threading

import pytest

from tests.tracking.wandb_server import StandIn


@pytest.fixture
def server(monkeypatch):
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in server.variables().items():
            monkeypatch.setenv(name, value)
        yield server
        server.closed.set()
        server.shutdown()
