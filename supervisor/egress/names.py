"""Remember which names a child looked up, so that the address it then dials leads back to one.

A name whose real addresses the child may not learn, or that we did not resolve, gets a stand-in: an
IPv4 address that means only that name, to this one child.
"""

from collections.abc import Callable, Sequence
from ipaddress import IPv4Network
from itertools import count
from typing import TypeVar

from supervisor.egress.hosts import Address

MAX_ADDRESSES = 4096
MAX_NAMES_AT_AN_ADDRESS = 16
# A server's own guard against forged requests refuses every private and reserved range. These count
# as public, and hold no public service. No packet is ever sent to a stand-in.
STAND_IN_RANGES = IPv4Network("29.0.0.0/12"), IPv4Network("21.0.0.0/12")

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class NameTable:
    """The latest answers that one child was given. Stand-ins avoid a range that `is_in_use`."""

    def __init__(self, is_in_use: Callable[[IPv4Network], bool]) -> None:
        unused = (each for each in STAND_IN_RANGES if not is_in_use(each))
        self._range = next(unused, STAND_IN_RANGES[0])
        self._numbers = count(1)
        self._stand_ins: dict[str, Address] = {}
        self._answers: dict[Address, dict[str, Sequence[Address]]] = {}

    def stand_in(self, name: str) -> Address:
        address = self._stand_ins.get(name)
        if address is None:
            address = self._range[next(self._numbers) % self._range.num_addresses]
        _put_last(self._stand_ins, name, address, MAX_ADDRESSES)
        names: dict[str, Sequence[Address]] = {name: ()}
        _put_last(self._answers, address, names, MAX_ADDRESSES)
        return address

    def remember(self, name: str, addresses: Sequence[Address]) -> None:
        """Note a name's real addresses."""
        for address in addresses:
            # The child may choose an IP version that this machine has no route for.
            other_version = [each for each in addresses if each.version != address.version]
            names = self._answers.get(address, {})
            _put_last(names, name, [address, *other_version], MAX_NAMES_AT_AN_ADDRESS)
            _put_last(self._answers, address, names, MAX_ADDRESSES)

    def names_at(self, address: Address) -> dict[str, Sequence[Address]]:
        """The names that were answered with this address, the latest first.

        Each comes with the real addresses to try for it, of which a stand-in has none.
        """
        return dict(reversed(self._answers.get(address, {}).items()))

    def could_be_stand_in(self, address: Address) -> bool:
        return address in self._range


def _put_last(table: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    """Store a value as the newest, and drop the oldest if there are more than `limit`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
