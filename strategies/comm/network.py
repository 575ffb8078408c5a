"""Which network interface the ranks use.

Left alone, gloo listens on whatever the host's name resolves to. On many hosts and in containers that is loopback.
"""

import os
import socket
import sys
from contextlib import suppress

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def own_address_towards(host: str) -> str | None:
    """The address from which this machine would send to `host`. Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return None


def use_loopback() -> None:
    """For a run that never leaves this machine."""
    if sys.platform != "win32":  # Its loopback has no fixed name.
        for variable in (GLOO_INTERFACE, "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")


def use_interface_towards(*hosts: str) -> None:
    """Give gloo the interface that leads to the first of `hosts` that is not reached over loopback.

    NCCL is left alone: it passes over loopback by itself, and prefers the fastest network.
    """
    if GLOO_INTERFACE in os.environ:
        return
    import psutil

    routed = (own_address_towards(host) for host in hosts)
    wanted = next((address for address in routed if address and not is_loopback(address)), None)
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries]
        # gloo takes an interface's first address, so an alias on the loopback interface is of no use.
        if wanted in addresses and not any(map(is_loopback, addresses)):
            os.environ[GLOO_INTERFACE] = name
            return
