import sys

from tests import tiny

# `timeout make train` sends SIGTERM twice within microseconds: once itself, and once through make.
SIGNALLED_INSIDE_THE_HANDLER = """
import faulthandler, signal, sys
from lightning_freq.distributed import signals
faulthandler.dump_traceback_later(30, exit=True)
with signals.deferred():
    handler = signal.getsignal(signal.SIGTERM)
    sys.setprofile(lambda *_: signal.raise_signal(signal.SIGTERM))
    handler(signal.SIGTERM, None)
    sys.setprofile(None)
    print(signals.stop_requested())
print(signals.stop_requested(), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
"""


def test_a_signal_that_arrives_while_another_is_handled_does_not_hang_and_none_outlives_a_run():
    found = tiny.succeed("-c", SIGNALLED_INSIDE_THE_HANDLER, command=[sys.executable])
    assert found.stdout == "True\nFalse True\n"
