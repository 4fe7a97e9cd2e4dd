"""Packet filters in classic BPF: which segments plugsup reads, and which resets are dropped."""

import socket
import struct

from msgspec import Struct

from supervisor.egress.hosts import Address

# On the packets that plugsup itself sends. A child cannot set a mark.
OUR_MARK = 1
SYN, RST, ACK = 0x02, 0x04, 0x10

INSTRUCTION = struct.Struct("HBBI")
_LOAD_WORD, _LOAD_BYTE, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x30, 0x15, 0x45, 0x06
# Negative offsets, from which a filter reads the IP header and the packet's mark.
_IP, _MARK = 0xFFF00000, 0xFFFFF014
_TC_PASS, _TC_DROP = 0, 2
_ENOUGH_BYTES = 128

# Offsets in the IP header, by IP version.
_PROTOCOL, _DESTINATION, _TCP = {4: 9, 6: 6}, {4: 16, 6: 24}, {4: 20, 6: 40}
# Offsets in the TCP header.
_SEQUENCE, _FLAGS = 4, 13


class _PacketTest(Struct, frozen=True):
    """A comparison of the word or byte at `offset` with `value`."""

    offset: int
    value: int
    load: int = _LOAD_WORD
    jump: int = _IF_EQUAL


def openings_and_resets(version: int) -> bytes:
    """For a raw socket: keep the segments with SYN or RST, except our own."""
    flags = _PacketTest(_IP + _TCP[version] + _FLAGS, SYN | RST, _LOAD_BYTE, _IF_ANY_BIT)
    return _compile([flags, _PacketTest(_MARK, 0)], if_all=_ENOUGH_BYTES, otherwise=0)


def drop_closed_port_resets(to: Address) -> bytes:
    """For a device: drop the resets by which Linux tells this address that a port is closed."""
    tcp = _IP + _TCP[to.version]
    tests = [
        _PacketTest(tcp + _FLAGS, RST | ACK, _LOAD_BYTE),
        _PacketTest(tcp + _SEQUENCE, 0),
        _PacketTest(_IP + _PROTOCOL[to.version], socket.IPPROTO_TCP, _LOAD_BYTE),
        _PacketTest(_MARK, 0),
    ]
    for index, (word,) in enumerate(struct.iter_unpack("!I", to.packed)):
        tests.append(_PacketTest(_IP + _DESTINATION[to.version] + 4 * index, word))
    return _compile(tests, if_all=_TC_DROP, otherwise=_TC_PASS)


def _compile(tests: list[_PacketTest], *, if_all: int, otherwise: int) -> bytes:
    program = b""
    for number, test in enumerate(tests, 1):
        to_the_last = 2 * (len(tests) - number) + 1
        program += INSTRUCTION.pack(test.load, 0, 0, test.offset)
        program += INSTRUCTION.pack(test.jump, 0, to_the_last, test.value)
    endings = (INSTRUCTION.pack(_RETURN, 0, 0, result) for result in (if_all, otherwise))
    return program + b"".join(endings)
