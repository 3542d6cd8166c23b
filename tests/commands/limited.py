"""The command line, in a process that has the limit which LIMIT names."""

import ctypes
import os
import resource
from pathlib import Path

from lightning_freq import cli


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)


def little_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)


def permissions():
    """Root ignores them until it gives up CAP_DAC_OVERRIDE, the second of its capabilities."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)
    libc.capget(header, sets)
    sets[0] &= ~2
    libc.capset(header, sets)


def main(words):
    {"files": small_files, "memory": little_memory, "permissions": permissions}[
        os.environ["LIMIT"]
    ]()
    return cli.main(words)
