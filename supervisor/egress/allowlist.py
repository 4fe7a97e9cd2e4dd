"""What one plugin may connect to. Pure.

A host is judged twice: as it was asked for, before any look-up, since a DNS query can carry data
out; then by the addresses that it stands for.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from ipaddress import IPv4Address, IPv6Network

from attrs import field, frozen

from supervisor.bundle import is_public_address
from supervisor.egress.hosts import (
    LOCALHOST,
    WEB_PORTS,
    Address,
    Host,
    format_host,
    is_localhost,
    parse_entry,
    parse_host,
)

MAX_FORWARDS = 64

_NAT64 = IPv6Network("64:ff9b::/96")
_UNSAFE = re.compile(r"^-|[^A-Za-z0-9._:%\[\]-]")


@frozen
class Denial:
    """A connection that was refused, and the `hosts` entries that together would allow it."""

    host: str
    port: int
    reason: str
    grants: tuple[str, ...]
    # The reason and the grants hold what a look-up found, which the plugin must not learn.
    confidential: bool = field(default=False, eq=False, kw_only=True)


class DeniedError(Exception):
    def __init__(self, denial: Denial) -> None:
        super().__init__(f"{denial.host}:{denial.port} is refused: {denial.reason}")
        self.denial = denial


class Allowlist:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._entries = tuple(map(parse_entry, hosts))
        forwards = {
            (str(address), port)
            for entry in self._entries
            for address in entry.loopback
            for port in ((entry.port,) if isinstance(entry.port, int) else WEB_PORTS)
        }
        if len(forwards) > MAX_FORWARDS:
            raise ValueError(
                f"grant at most {MAX_FORWARDS} loopback ports; one of localhost counts as two"
            )
        self.loopback: tuple[tuple[str, int], ...] = tuple(sorted(forwards))

    def admit(self, text: str, port: int) -> Host:
        """Return the host in its normal form if it is on the list. Raises DeniedError."""
        try:
            host = parse_host(text)
        except ValueError:
            shown = _UNSAFE.sub("?", text[:100]) or "?"
            raise DeniedError(Denial(shown, port, "it is not a well-formed host", ())) from None
        if not 0 < port < 65536:
            raise DeniedError(Denial(format_host(host), port, "there is no such port", ()))
        if is_localhost(host):
            listed = bool(self.local_addresses(host, port))
        elif isinstance(host, str):
            listed = any(e.opens(port) and e.covers(host) for e in self._entries)
        else:
            listed = self._granted(host, port) or (self._has("*", port) and is_public_address(host))
        if not listed:
            raise DeniedError(
                Denial(format_host(host), port, "it is not granted", _grants([host], port))
            )
        return host

    def local_addresses(self, host: Host, port: int) -> list[Address]:
        """The granted addresses to try for a loopback host; none for any other."""
        if is_localhost(host):
            return [address for address in LOCALHOST if self._granted(address, port)]
        if isinstance(host, str) or not host.is_loopback or not self._granted(host, port):
            return []
        # A forward has already accepted, so its client won't go on to localhost's other address.
        if host in LOCALHOST and self._has("localhost", port):
            return sorted(LOCALHOST, key=lambda address: address != host)
        return [host]

    def check_addresses(
        self, host: Host, port: int, addresses: Sequence[Address], own: Collection[Address]
    ) -> None:
        """Raise DeniedError unless each address is granted, or public and not this machine's."""
        barred = [
            address
            for address in addresses
            if not self._granted(address, port)
            and (not is_public_address(address) or _unwrapped(address) in own)
        ]
        if not barred:
            return
        named = isinstance(host, str)
        reason = f"it {'resolves to' if named else 'is'} {_kind(barred[0])} address {barred[0]}"
        grants = _grants(barred, port)
        raise DeniedError(Denial(format_host(host), port, reason, grants, confidential=named))

    def _granted(self, address: Address, port: int) -> bool:
        return any(
            entry.opens(port) and (entry.covers(address) or address in entry.loopback)
            for entry in self._entries
        )

    def _has(self, target: str, port: int) -> bool:
        return any(entry.target == target and entry.opens(port) for entry in self._entries)


def _unwrapped(address: Address) -> Address:
    return IPv4Address(address.packed[-4:]) if address in _NAT64 else address


def _kind(address: Address) -> str:
    if is_public_address(address):
        return "this machine's own"
    if address.is_loopback:
        return "the loopback"
    if address.is_link_local:
        return "the link-local"
    return "the reserved" if address.is_unspecified or address.is_multicast else "the private"


def _grants(hosts: Sequence[Host], port: int) -> tuple[str, ...]:
    grants = []
    for host in hosts:
        if is_localhost(host):
            grants.append(f"localhost:{port}")
        elif isinstance(host, str):
            grants.append(host if port in WEB_PORTS else f"{host}:{port}")
        elif host.is_unspecified or host.is_multicast:
            return ()
        else:
            grants.append(f"{format_host(host)}:{port}")
    return tuple(grants)
