import resource
import signal
from pathlib import Path

import pytest
import torch

from lightning_freq.errors import InputError, RunError
from lightning_freq.store.checkpoints import Checkpoints
from lightning_freq.store.metrics import Logged, MetricsFile
from lightning_freq.store.run_folder import RunFolder


def two_checkpoints():
    checkpoints = Checkpoints(Path("checkpoints"))
    for step in (1, 2):
        checkpoints.save({"step": step, "weights": torch.zeros(10_000)})
    return checkpoints


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:5000], lambda b: b[:20_000] + b"x" + b[20_001:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_previous_one_and_says_so(damage, caplog):
    checkpoints = two_checkpoints()
    checkpoints.last.write_bytes(damage(checkpoints.last.read_bytes()))
    assert checkpoints.load_newest()["step"] == 1
    assert "Falling back to previous.ckpt" in caplog.text


def test_a_write_that_fails_half_way_keeps_the_last_checkpoint():
    checkpoints, limits = two_checkpoints(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot write checkpoints/last\.ckpt"):
            checkpoints.save({"step": 3, "weights": torch.zeros(3_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert checkpoints.load_newest()["step"] == 2
    assert sorted(file.name for file in Path("checkpoints").iterdir()) == [
        "last.ckpt",
        "previous.ckpt",
    ]


def test_a_row_cut_short_by_a_kill_is_not_read():
    metrics, logged = MetricsFile(Path("metrics.csv")), Logged(0, 5, {"train/loss": 0.25})
    metrics.truncate(0)
    metrics.append(logged)
    with metrics.path.open("a") as file:
        file.write("0,6,train/loss,0.")
    assert metrics.read() == [logged]


def test_a_folder_from_a_later_release_is_refused():
    Path("run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        RunFolder(".").read_manifest()
