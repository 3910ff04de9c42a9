"""This host's network interfaces and ports. By itself gloo takes that of the host's name: often the loopback."""

import contextlib
import errno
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
    return next((name for _, name in socket.if_nameindex() if own and address_of(name) == own), "")


def address_of(name: str) -> str:
    """An interface's IPv4 address; or nothing."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24])
    return ""


def check_exist(names: str) -> None:
    """`names` has commas between them."""
    known = [name for _, name in socket.if_nameindex()]
    for name in filter(None, names.split(",")):
        if name not in known and not address_of(name):
            listed = ", ".join(f"{each} ({address_of(each) or 'no IPv4 address'})" for each in known)
            raise ValueError(f"this host has no network interface '{name}', but only {listed}")


def obstacle_to(address: str, port: int, seconds: float) -> str:
    """Why no connection can be made; or nothing."""
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError as error:
        return error.strerror or "there is no answer"
    return ""


def listen_as_master(address: str, port: int) -> socket.socket:
    """On that address alone, unless it is a name that only this host takes for its loopback."""
    try:
        family, _, _, _, (found, *_) = min(
            socket.getaddrinfo(address, port), key=lambda each: each[0] != socket.AF_INET
        )
        is_misread = is_loopback(str(found)) and not is_loopback(address)
        return socket.create_server(("" if is_misread else found, port), family=family)
    except OSError as error:
        why = "it is not an address of this host" if error.errno == errno.EADDRNOTAVAIL else error.strerror
        raise ValueError(f"rank 0 cannot listen at {address} port {port}: {why}") from None


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address.lower() == "localhost"
