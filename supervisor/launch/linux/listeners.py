"""The listening sockets through which a child in an empty network namespace reaches out.

The shim makes them inside the namespace and sends them here, unbound. As the namespace's owner
we may bind any port in it, 80 included, which the child may not.
"""

import socket
from collections.abc import Sequence

from msgspec import Struct

from supervisor.egress import Dialer

Address = tuple[str, int]

# Any free port. It is bound last, so that it cannot take one that is granted.
_PROXY = "127.0.0.1", 0


class EgressSpec(Struct, frozen=True):
    """What a launch is asked to provide."""

    dialer: Dialer
    forwarded: Sequence[Address]

    @property
    def addresses(self) -> list[Address]:
        has_ipv6 = any(":" in host for host, _ in self.forwarded) and _has_ipv6()
        return [*(each for each in self.forwarded if has_ipv6 or ":" not in each[0]), _PROXY]

    @property
    def families(self) -> list[int]:
        return [socket.AF_INET6 if ":" in host else socket.AF_INET for host, _ in self.addresses]


class EgressListeners(Struct, frozen=True):
    dialer: Dialer
    proxy: socket.socket
    forwards: dict[Address, socket.socket]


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
