"""The address at which the job's other hosts reach this one."""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mindformers_ckpt.errors import StorageError

ADDRESS_VARIABLE = "MFCKPT_ADDRESS"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
_LEADER_VARIABLES = ("MASTER_ADDR", "MS_SCHED_HOST")  # as torchrun and msrun set them
_BRIDGES = ("docker", "virbr", "br-", "cni")  # which lead only to this host's own guests
_SIOCGIFADDR = 0x8915


def own_address() -> str:
    """Choose the address to listen on in a job of several hosts. No packet is sent to it."""
    if given := os.environ.get(ADDRESS_VARIABLE):
        try:
            return str(socket.getaddrinfo(given, 1, type=socket.SOCK_DGRAM)[0][4][0])
        except OSError as error:
            raise StorageError(f"{ADDRESS_VARIABLE} is {given!r}, which is no address: {error}") from None
    for address in _candidates():
        # Debian gives a host's own name the address 127.0.1.1, which would lead every other host to itself.
        if not ipaddress.ip_address(address).is_loopback:
            return address
    raise StorageError(f"this host has no address but loopback. Set {ADDRESS_VARIABLE} to the one that others reach.")


def named_interfaces(setting: str, names: list[str]) -> list[str]:
    """Select interfaces as NCCL does: by a list of prefixes, in which "=" asks for whole names and "^" for the rest."""
    is_negated, is_exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    wanted = [word.strip() for word in setting.lstrip("^=").split(",") if word.strip()]
    whole = [word for word in wanted if word in names]
    by_prefix = [name for word in wanted for name in names if name.startswith(word) and not is_exact]
    matching = list(dict.fromkeys(whole + by_prefix))
    return [name for name in names if name not in matching] if is_negated else matching


def _candidates() -> Iterator[str]:
    """Addresses of this host, best first."""
    interfaces = _interfaces()
    for variable in _INTERFACE_VARIABLES:
        for name in named_interfaces(os.environ.get(variable, ""), list(interfaces)):
            yield interfaces[name]
    for host in filter(None, [*map(os.environ.get, _LEADER_VARIABLES), socket.gethostname()]):
        with suppress(OSError):
            yield _address_towards(host)
    routes = [line.split() for line in Path("/proc/self/net/route").read_text().splitlines()]
    default = [name for name, destination, *_ in routes if destination == "00000000"]
    for name in sorted(interfaces, key=lambda name: (name not in default, name.startswith(_BRIDGES))):
        yield interfaces[name]


def _address_towards(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # this only looks the route up
        return str(probe.getsockname()[0])


def _interfaces() -> dict[str, str]:
    """Each interface's IPv4 address, or else a global IPv6 one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24])
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, name = line.split()
            if scope == "00":
                found.setdefault(name, str(ipaddress.IPv6Address(bytes.fromhex(digits))))
    return found
