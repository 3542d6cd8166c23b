"""The command line, with a real signal sent at a chosen call of a chosen function.

FAULT is "PLACE CALL SIGNAL RANK". The signal goes to the whole process group, as a scheduler's
or a terminal's does. With the word "alone" after it, it goes to that rank only.
"""

import os
import signal
import sys

from lightning_freq import cli

cli._quieten()

from lightning_freq.attacks import Attack  # noqa: E402
from lightning_freq.distributed import ranks  # noqa: E402
from lightning_freq.training.module import BandModule  # noqa: E402

PLACES = {"step": (BandModule, "training_step"), "attack": (Attack, "run"), "save": (os, "fsync")}


def counts(place, arguments):
    if place == "save":
        return ".last.ckpt" in os.readlink(f"/proc/self/fd/{arguments[0]}")
    return place == "step" or not arguments[0].random_start


def plant(place, call, name, rank, alone=None):
    owner, function = PLACES[place]
    original, calls = getattr(owner, function), []

    def faulty(*arguments, **options):
        if ranks.rank() == int(rank) and counts(place, arguments):
            calls.append(1)
            if len(calls) == int(call):
                if place == "save":
                    os.ftruncate(arguments[0], 1000)
                os.kill(os.getpid() if alone else 0, signal.Signals[name])
        return original(*arguments, **options)

    setattr(owner, function, faulty)


def main(arguments=None):
    if os.environ.get("FAULT"):
        plant(*os.environ["FAULT"].split())
    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
