"""Parse hosts and `hosts` entries into one spelling each, so that what is checked is used."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import TypeAlias

import idna
from msgspec import Struct

from supervisor.text import printable

Address: TypeAlias = IPv4Address | IPv6Address
AddressRange: TypeAlias = IPv4Network | IPv6Network
Host: TypeAlias = str | Address

WEB_PORTS = (80, 443)
ALL_PORTS = range(1, 65536)
LOCALHOST: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))

_LABEL = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORTS = r"[0-9]{1,5}(?:-[0-9]{1,5})?|\*"
_ENTRY = re.compile(r"(\[[^]]*\]|[^]:/[]+)(?:/([0-9]{1,3}))?" + f"(?::({_PORTS}))?")
# Linux takes a connection to the unspecified address for one to loopback.
_LOOPBACK = tuple(map(ip_network, ("127.0.0.0/8", "0.0.0.0/32", "::/127")))
_HOW_TO_WRITE = (
    "write a name, *.suffix, *, an IPv4 or [IPv6] address or a range such as 10.0.0.0/8,"
    " then :PORT, :FIRST-LAST or :* if need be, with no scheme or path"
)


class HostEntry(Struct, frozen=True):
    """One entry of a `hosts` grant.

    `target` is a name, `*.suffix`, `*`, or a range, which may be of one address. Without a `port`,
    the entry opens WEB_PORTS. A range of ports holds two or more.
    """

    target: str | AddressRange
    port: int | range | None

    def __str__(self) -> str:
        if isinstance(self.target, str):
            text = self.target
        else:
            text = format_host(self.target.network_address)
            if self.target.num_addresses > 1:
                text += f"/{self.target.prefixlen}"
        if self.port == ALL_PORTS and not self.loopback:
            return f"{text}:*"
        if isinstance(self.port, range):
            return f"{text}:{self.port.start}-{self.port.stop - 1}"
        return text if self.port is None else f"{text}:{self.port}"

    @property
    def ports(self) -> Sequence[int]:
        return (self.port,) if isinstance(self.port, int) else self.port or WEB_PORTS

    @property
    def loopback(self) -> tuple[Address, ...]:
        """The loopback addresses that this entry names."""
        if isinstance(self.target, str):
            return LOCALHOST if self.target == "localhost" else ()
        return (self.target.network_address,) if self.target.is_loopback else ()

    def opens(self, port: int) -> bool:
        return port in self.ports

    def covers(self, host: Host) -> bool:
        """Whether the entry matches the host. Names and `*` match names, and ranges addresses."""
        if not isinstance(self.target, str):
            return not isinstance(host, str) and host in self.target
        if not isinstance(host, str):
            return False
        return host.endswith(self.target[1:]) if self.target[0] == "*" else host == self.target


def check_host(text: str) -> str:
    """Return the normal form of a `hosts` entry, or raise ValueError saying how to write it."""
    return str(parse_entry(text))


def parse_entry(text: str) -> HostEntry:
    try:
        return _parse_entry(text)
    except ValueError as error:
        raise ValueError(f'"{printable(text, 100)}" is not a host entry; {error}') from None


def parse_host(text: str) -> Host:
    """Read a name or an address, with or without brackets. Raises ValueError."""
    if len(text) > 254 or "%" in text:
        raise ValueError("too long, or with a zone")
    if ":" in text:
        return unmapped(IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text))
    if not text.isascii():
        # Not the standard library's codec, whose older rules turn some names into other names.
        text = idna.encode(text, uts46=True).decode()
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    # Resolvers read 0x7f.1 and 2130706433 as addresses, so what ends in a number must be one.
    if _NUMBER.fullmatch(labels[-1]):
        return IPv4Address(name)
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("not a name")
    return name


def unmapped(address: Address) -> Address:
    """The IPv4 address that ::ffff:a.b.c.d stands for. Any other address is returned as it is."""
    return getattr(address, "ipv4_mapped", None) or address


def format_host(host: Host) -> str:
    """The host as it is written before a port: an IPv6 address in brackets."""
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def is_localhost(host: Host) -> bool:
    return isinstance(host, str) and host.rpartition(".")[2] == "localhost"


def _parse_entry(text: str) -> HostEntry:
    match = _ENTRY.fullmatch(text)
    if not match:
        raise ValueError(_HOW_TO_WRITE)
    host, prefix, ports = match.groups()
    entry = HostEntry(_parse_target(host, prefix), _parse_ports(ports) if ports else None)
    if ports == "*" and entry.loopback:
        raise ValueError(
            "grant loopback port by port or by range: localhost:5432, localhost:3000-3999"
        )
    return entry


def _parse_ports(text: str) -> int | range:
    if text == "*":
        return ALL_PORTS
    first_text, _, last_text = text.partition("-")
    first, last = int(first_text), int(last_text or first_text)
    if first not in ALL_PORTS or last not in ALL_PORTS:
        raise ValueError("use a port from 1 to 65535")
    if first > last:
        raise ValueError(f"write the lower port first: {last}-{first}")
    return first if first == last else range(first, last + 1)


def _parse_target(text: str, prefix: str | None) -> str | AddressRange:
    if text == "*" and prefix is None:
        return text
    wildcard = "*." if text.startswith("*.") else ""
    try:
        host = parse_host(text.removeprefix(wildcard))
    except ValueError:
        raise ValueError(_HOW_TO_WRITE) from None
    if not isinstance(host, str) and not wildcard:
        return _parse_range(host, prefix)
    if not isinstance(host, str) or prefix:
        raise ValueError(_HOW_TO_WRITE)
    if is_localhost(host) and wildcard + host != "localhost":
        raise ValueError("write localhost:PORT, which covers the names below it")
    return wildcard + host


def _parse_range(first: Address, prefix: str | None) -> AddressRange:
    try:
        network = ip_network((first, int(prefix or first.max_prefixlen)))
    except ValueError:
        raise ValueError("write a range as its first address and length: 10.0.0.0/8") from None
    if network.num_addresses > 1 and any(map(network.overlaps, _LOOPBACK)):
        raise ValueError("a range can't hold loopback; write localhost:PORT, or * for public hosts")
    if first.is_unspecified or first.is_multicast:
        raise ValueError("that address names no machine; for this machine write localhost:PORT")
    return network
