import sys

from lightning_freq.distributed import signals
from tests import tiny

# `timeout make train` sends SIGTERM twice within microseconds: once itself, and once through make.
SIGNALLED_INSIDE_THE_HANDLER = """
import faulthandler, runpy, signal, sys
faulthandler.dump_traceback_later(10, exit=True)
signals = runpy.run_path(sys.argv[1])
signals["listen"]()
handler = signal.getsignal(signal.SIGTERM)
sys.setprofile(lambda *_: signal.raise_signal(signal.SIGTERM))
handler(signal.SIGTERM, None)
sys.setprofile(None)
print(signals["stop_requested"]())
"""


def test_a_signal_that_arrives_while_another_is_handled_does_not_hang_the_run():
    python = [sys.executable, "-c", SIGNALLED_INSIDE_THE_HANDLER]
    assert tiny.succeed(signals.__file__, command=python).stdout == "True\n"
