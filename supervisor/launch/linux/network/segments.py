"""Read the segments that open and refuse TCP connections in a child's namespace, and answer them.

A connection is accepted without a listener, by TCP_REPAIR: Linux's way to make a socket that is
already connected, at given sequence numbers. No window scaling is agreed. On a loopback device 64
KiB is enough, and a SYN's options need not be read.
"""

import ctypes
import os
import socket
import struct
from ipaddress import IPv4Address, IPv6Address
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from msgspec import Struct

from supervisor.egress.hosts import Address
from supervisor.launch.linux.network import filters
from supervisor.launch.linux.network.filters import ACK, OUR_MARK, RST, SYN

# These are named as in Linux's headers.
SO_ATTACH_FILTER, IP_PKTINFO, IPV6_TRANSPARENT = 26, 8, 75
TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ, TCP_REPAIR_OPTIONS = 19, 20, 21, 22
TCP_REPAIR_WINDOW, TCP_REPAIR_ON, TCP_REPAIR_OFF_NO_WP = 29, 1, -1
TCP_RECV_QUEUE, TCP_SEND_QUEUE, TCPOPT_MSS, TCPOPT_WINDOW = 1, 2, 2, 3

_WINDOW, _SEGMENT_BYTES = 65535, 16000
_TCP_HEADER = struct.Struct("!HHIIBBH4x")
_CHECKSUM = slice(16, 18)
_WRAP = 2**32


class Endpoint(Struct, frozen=True):
    """One end of a TCP connection."""

    address: Address
    port: int


class Segment(Struct, frozen=True, kw_only=True):
    """The header of a TCP segment. `flags` holds only SYN, RST and ACK."""

    source: Endpoint
    destination: Endpoint
    flags: int
    sequence: int
    acknowledged: int = 0

    @property
    def says_closed(self) -> bool:
        """Whether this is Linux's reply to a SYN for a port where nothing listens."""
        return self.flags == RST | ACK and self.sequence == 0

    def reply(self, flags: int, sequence: int) -> "Segment":
        """The answer to this segment, which is a SYN."""
        return Segment(
            source=self.destination,
            destination=self.source,
            flags=flags,
            sequence=sequence,
            acknowledged=(self.sequence + 1) % _WRAP,
        )

    def refused_syn(self, sender: Address) -> "Segment":
        """The SYN that this reset answers, as if it had come from the address `sender`."""
        source, sequence = Endpoint(sender, self.destination.port), (self.acknowledged - 1) % _WRAP
        return Segment(source=source, destination=self.source, flags=SYN, sequence=sequence)


class RawSocket:
    """A raw TCP socket of one IP version, in a child's namespace. Its methods raise OSError."""

    def __init__(self, raw: socket.socket) -> None:
        self.socket = raw
        self.version = 4 if raw.family == socket.AF_INET else 6
        raw.setblocking(False)
        act_for_any_address(raw)
        program = filters.openings_and_resets(self.version)
        code = ctypes.create_string_buffer(program)
        length = len(program) // filters.INSTRUCTION.size
        raw.setsockopt(
            SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", length, ctypes.addressof(code))
        )
        if self.version == 6:
            raw.setsockopt(IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

    def receive(self) -> Segment:
        """Return the next segment with SYN or RST, or raise BlockingIOError."""
        packet, ancillary, _, (sender, *_) = self.socket.recvmsg(128, 64)
        source: Address
        destination: Address
        if self.version == 4:
            source, destination = IPv4Address(packet[12:16]), IPv4Address(packet[16:20])
            packet = packet[4 * (packet[0] & 0xF) :]
        else:
            [(_, _, packet_info)] = ancillary
            source, destination = IPv6Address(sender), IPv6Address(packet_info[:16])
        from_port, to_port, sequence, acknowledged, _, flags, _ = _TCP_HEADER.unpack_from(packet)
        return Segment(
            source=Endpoint(source, from_port),
            destination=Endpoint(destination, to_port),
            flags=flags & (SYN | RST | ACK),
            sequence=sequence,
            acknowledged=acknowledged,
        )

    def send(self, segment: Segment) -> None:
        source, destination = segment.source.address, segment.destination.address
        options = struct.pack("!BBH", TCPOPT_MSS, 4, _SEGMENT_BYTES) if segment.flags & SYN else b""
        size = _TCP_HEADER.size + len(options)
        ports = segment.source.port, segment.destination.port
        numbers = segment.sequence, segment.acknowledged
        header = bytearray(
            _TCP_HEADER.pack(*ports, *numbers, size // 4 << 4, segment.flags, _WINDOW)
        )
        header += options
        pseudo_header = source.packed + destination.packed + struct.pack("!HH", IPPROTO_TCP, size)
        # The Internet checksum: a sum of 16-bit words with carry is a remainder by 0xFFFF.
        header[_CHECKSUM] = (-int.from_bytes(pseudo_header + header) % 0xFFFF).to_bytes(2)
        self.socket.sendmsg([header], [sent_from(source)], 0, (str(destination), 0))

    def refuse(self, syn: Segment) -> None:
        self.send(syn.reply(RST | ACK, sequence=0))

    def accept(self, syn: Segment, unused: socket.socket) -> None:
        """Make a new TCP socket the other end of the connection that `syn` asks for."""

        def set_option(option: int, *words: int) -> None:
            unused.setsockopt(IPPROTO_TCP, option, struct.pack(f"{len(words)}I", *words))

        syn_ack = syn.reply(SYN | ACK, sequence=int.from_bytes(os.urandom(3)))
        next_in = syn_ack.acknowledged
        act_for_any_address(unused)
        # This also lets it bind a port on which the child listens.
        set_option(TCP_REPAIR, TCP_REPAIR_ON)
        for queue, sequence in (TCP_RECV_QUEUE, next_in), (TCP_SEND_QUEUE, syn_ack.sequence + 1):
            set_option(TCP_REPAIR_QUEUE, queue)
            set_option(TCP_QUEUE_SEQ, sequence)
        set_option(socket.TCP_MAXSEG, _SEGMENT_BYTES)
        unused.bind((str(syn.destination.address), syn.destination.port))
        unused.connect((str(syn.source.address), syn.source.port))
        set_option(TCP_REPAIR_OPTIONS, TCPOPT_MSS, _SEGMENT_BYTES, TCPOPT_WINDOW, 0)
        set_option(TCP_REPAIR_WINDOW, syn.sequence, _WINDOW, _WINDOW, _WINDOW, next_in)
        unused.setsockopt(IPPROTO_TCP, TCP_REPAIR, TCP_REPAIR_OFF_NO_WP)
        # And this lets the child begin to listen there later.
        unused.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.send(syn_ack)


def check_repair(unused: socket.socket) -> None:
    """Raise OSError unless `RawSocket.accept` can work on this host."""
    for mode in (TCP_REPAIR_ON, TCP_REPAIR_OFF_NO_WP):
        unused.setsockopt(IPPROTO_TCP, TCP_REPAIR, mode)


def act_for_any_address(ours: socket.socket) -> None:
    """Let a socket send from an address that is not local, and past what stops Linux's replies."""
    ours.setsockopt(SOL_SOCKET, socket.SO_MARK, OUR_MARK)
    if ours.family == socket.AF_INET:
        ours.setsockopt(IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    else:
        ours.setsockopt(IPPROTO_IPV6, IPV6_TRANSPARENT, 1)


def sent_from(address: Address) -> tuple[int, int, bytes]:
    """The ancillary data by which `sendmsg` chooses a packet's source."""
    if address.version == 4:
        return IPPROTO_IP, IP_PKTINFO, struct.pack("4x4s4x", address.packed)
    return IPPROTO_IPV6, socket.IPV6_PKTINFO, struct.pack("16s4x", address.packed)
