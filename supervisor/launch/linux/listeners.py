"""The listening sockets through which a child in an empty network namespace reaches out.

The shim makes them inside the namespace, and sends them to plugsup unbound. plugsup owns the
namespace, so it may bind any port in it, 80 included, which the child may not.
"""

import socket
from collections.abc import Sequence

from msgspec import Struct

from supervisor.egress.dialer import Dialer

SocketAddress = tuple[str, int]

# Any free port. It is bound last, so that it cannot take one that is granted.
_PROXY = "127.0.0.1", 0


class EgressSpec(Struct, frozen=True):
    """The network that a child is to get.

    `dialer` makes its connections. `forwarded` are the granted loopback addresses, which it reaches
    directly and not through the proxy.
    """

    dialer: Dialer
    forwarded: Sequence[SocketAddress]

    @property
    def addresses(self) -> list[SocketAddress]:
        """The addresses to listen on. The proxy's is the last."""
        has_ipv6 = any(":" in host for host, _ in self.forwarded) and _has_ipv6()
        usable = [(host, port) for host, port in self.forwarded if has_ipv6 or ":" not in host]
        return [*usable, _PROXY]

    @property
    def families(self) -> list[int]:
        """The address family of each socket that the shim must make."""
        return [socket.AF_INET6 if ":" in host else socket.AF_INET for host, _ in self.addresses]


class EgressListeners(Struct, frozen=True):
    """The bound sockets of one child: its HTTP proxy, and one for each forwarded address."""

    dialer: Dialer
    proxy: socket.socket
    forwards: dict[SocketAddress, socket.socket]


def bind_listeners(egress: EgressSpec, sockets: Sequence[socket.socket]) -> EgressListeners:
    listeners = dict(zip(egress.addresses, sockets, strict=True))
    for address, listener in listeners.items():
        listener.bind(address)
        listener.listen()
    return EgressListeners(egress.dialer, listeners.pop(_PROXY), listeners)


def _has_ipv6() -> bool:
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
