"""The listening sockets through which a child in an empty network namespace reaches out.

The shim makes them inside the namespace, and sends them to plugsup unbound. plugsup owns the
namespace, so it may bind any port in it, 80 included, which the child may not.
"""

import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from supervisor.egress.dialer import Dialer
from supervisor.egress.serving import serve_egress

# Any free port. It is bound last, so that it cannot take one that is granted.
_PROXY = "127.0.0.1", 0


class EgressSpec(Struct, frozen=True):
    """The network that a child is to get.

    `dialer` makes its connections. `forwarded` are the granted loopback addresses, which it reaches
    directly and not through the proxy. `collectors` report the refusals that are not yet read.
    """

    dialer: Dialer
    forwarded: Sequence[tuple[str, int]]
    collectors: set[Callable[[], None]]

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The addresses to listen on. The proxy's is the last."""
        has_ipv6 = any(":" in host for host, _ in self.forwarded) and _has_ipv6()
        usable = [(host, port) for host, port in self.forwarded if has_ipv6 or ":" not in host]
        return [*usable, _PROXY]

    @property
    def families(self) -> list[int]:
        """The address family of each socket that the shim must make."""
        return [socket.AF_INET6 if ":" in host else socket.AF_INET for host, _ in self.addresses]

    def listen(self, sockets: Sequence[socket.socket]) -> Callable[[], Awaitable[None]]:
        """Bind the shim's sockets to `addresses`, and return a function that serves them."""
        listeners = dict(zip(self.addresses, sockets, strict=True))
        for address, listener in listeners.items():
            listener.bind(address)
            listener.listen()
        return partial(serve_egress, self.dialer, listeners.pop(_PROXY), listeners)


def _has_ipv6() -> bool:
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False
