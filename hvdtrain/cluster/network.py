"""This host's network interfaces, and which of them the ranks should use."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Interface

import psutil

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
    found, links = [], psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        own = [IPv4Interface(f"{a.address}/{a.netmask}") for a in addresses if a.family == socket.AF_INET]
        if own and name in links and "up" in links[name].flags.split(",") and not own[0].is_loopback:
            found.append(Interface(name, own[0], links[name].speed))
    return found


def shared_network(hosts: Sequence[Sequence[Interface]]) -> list[Interface]:
    """Return one interface per host, all on the best network that joins them, or [] if none does."""
    choices = []
    for first in hosts[0]:
        # Match interfaces by subnet, or failing that by name, because a routed network gives each rack its
        # own subnet.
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
