"""Puts gloo on the network that the user has chosen for NCCL, or on the one to the first node."""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_GET_IPV4_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


@contextmanager
def gloo_on_a_reachable_interface() -> Iterator[None]:
    """Gloo would take the host name's address, which other nodes often cannot reach."""
    rule, first_node = os.environ.get("NCCL_SOCKET_IFNAME"), os.environ.get("MASTER_ADDR")
    name = None
    if "GLOO_SOCKET_IFNAME" not in os.environ and sys.platform == "linux":
        name = chosen_by(rule, interfaces()) if rule else first_node and towards(first_node)
    if name:
        os.environ["GLOO_SOCKET_IFNAME"] = name
    try:
        yield
    finally:
        if name:
            del os.environ["GLOO_SOCKET_IFNAME"]


def chosen_by(rule: str, names: Sequence[str]) -> str | None:
    """The first interface that NCCL's rule allows, with loopback last.

    The rule lists prefixes. A leading `^` excludes them, and `=` asks for whole names.
    """
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    whole, rule = rule.startswith("="), rule.removeprefix("=")
    listed = tuple(entry.partition(":")[0] for entry in rule.split(",") if entry)
    allowed = [n for n in names if (n in listed if whole else n.startswith(listed)) != excludes]
    return min(allowed, key=lambda name: name == "lo", default=None)


def towards(host: str) -> str | None:
    """The interface that routes to a host, unless that is loopback."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only looks up the route, and sends nothing.
        probe.connect((host, 1))
        own = probe.getsockname()[0]
        return next((n for n in interfaces() if n != "lo" and _ipv4_address(n) == own), None)
    return None


def interfaces() -> list[str]:
    """The network interfaces that have an address and a link, in the system's order."""
    return [name for _, name in socket.if_nameindex() if _has_address(name) and not _is_down(name)]


def _ipv4_address(name: str) -> str | None:
    with suppress(OSError), socket.socket() as probe:
        reply = fcntl.ioctl(probe, _GET_IPV4_ADDRESS, struct.pack("256s", name.encode()))
        return socket.inet_ntoa(reply[20:24])
    return None


def _has_address(name: str) -> bool:
    if _ipv4_address(name):
        return True
    with suppress(OSError):
        # Scope 00 is global. Every interface that is up has a link-local address.
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return any(row[3] == "00" and row[5] == name for row in rows)
    return False


def _is_down(name: str) -> bool:
    state = Path("/sys/class/net", name, "operstate")
    return state.exists() and state.read_text().strip() == "down"
