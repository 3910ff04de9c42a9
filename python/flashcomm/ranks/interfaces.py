"""Finds the network interface for gloo, which by itself takes that of the host's name: often the loopback."""

import contextlib
import fcntl
import ipaddress
import socket

_SIOCGIFADDR = 0x8915


def address_towards(host: str) -> str:
    """The IPv4 address from which this host would reach another; or nothing. It sends no packet."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return ""


def interface_for(rank: int, addresses: list[str]) -> str:
    """`addresses` are those from which the ranks reach the master. On its own host, that may be the loopback's."""
    own, outer = addresses[rank], [address for address in addresses if address and not is_loopback(address)]
    if is_loopback(own):
        if not outer:
            return "lo"
        own = address_towards(outer[0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                if socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]) == own:
                    return name
    return ""


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address.lower() == "localhost"
