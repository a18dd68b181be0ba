"""This host's network interfaces, and which of them the ranks should use."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

# Linux's SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK and IFF_UP.
_GET_FLAGS, _GET_ADDRESS, _GET_MASK, _UP = 0x8913, 0x8915, 0x891B, 1
_BRIDGES = ("docker", "br-", "virbr", "podman", "cni", "lxcbr", "lxdbr")
_TUNNELS = ("tun", "tap", "wg", "tailscale", "zt", "ppp", "flannel")


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface
    megabits: int = 0

    @property
    def is_bridge(self) -> bool:
        """Whether it serves local containers. Other hosts cannot reach it, though MPI will try."""
        return self.name.startswith(_BRIDGES)

    @property
    def is_virtual(self) -> bool:
        return self.is_bridge or self.name.startswith(_TUNNELS)


def list_interfaces() -> list[Interface]:
    """Return the IPv4 interfaces that are up, without loopback. Nothing is sent."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            try:
                flags, address, mask = (
                    fcntl.ioctl(handle, code, request) for code in (_GET_FLAGS, _GET_ADDRESS, _GET_MASK)
                )
            except OSError:  # It has no IPv4 address.
                continue
            own = IPv4Interface(f"{IPv4Address(address[20:24])}/{IPv4Address(mask[20:24])}")
            if struct.unpack_from("H", flags, 16)[0] & _UP and not own.is_loopback:
                found.append(Interface(name, own, _speed(name)))
    return found


def _speed(name: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        return max(0, int(Path("/sys/class/net", name, "speed").read_text()))
    return 0


def shared_network(hosts: Sequence[Sequence[Interface]]) -> list[Interface]:
    """Return one interface per host, all on the best network that joins them, or [] if none does."""
    choices = []
    for first in hosts[0]:
        # On one subnet, or failing that under one name: routed networks give each rack its own subnet.
        by_subnet = [[i for i in host if i.address.network == first.address.network] for host in hosts]
        by_name = [[i for i in host if i.name == first.name] for host in hosts]
        for routed, matches in enumerate((by_subnet, by_name)):
            chosen = [match[0] for match in matches if match and not match[0].is_bridge]
            if len({interface.address.ip for interface in chosen}) == len(hosts):
                choices.append(((first.is_virtual, routed, -min(i.megabits for i in chosen)), chosen))
    return min(choices, key=lambda choice: choice[0])[1] if choices else []


def interface_advice() -> str:
    """Return what to try when the ranks cannot reach each other."""
    interfaces = list_interfaces()
    best = shared_network([interfaces])
    if len(interfaces) < 2 or not best:
        return "Check that every host is up, and that no firewall stands between them."
    return (
        f"This host has several networks ({', '.join(i.name for i in interfaces)}), and MPI may have tried "
        f"the wrong one: use `mpirun --mca btl_tcp_if_include {best[0].name}` or "
        f"`horovodrun --network-interfaces {best[0].name}`."
    )
