"""Set up a child's network namespace by netlink, so that its SYNs wait for plugsup's answer.

Linux answers a SYN for a closed port with a reset, at once. Each function here prevents that for
one kind of address. Its docstring gives the same steps as commands. Each raises OSError, and no
SYN waits until its last step is done.
"""

import os
import socket
import struct
from ipaddress import IPv4Address, IPv6Address
from socket import AF_INET, AF_INET6

from supervisor.egress.hosts import Address
from supervisor.launch.linux.network import filters

# The child's addresses, by IP version: RFC 7600's dummy address, and a unique local one. With only
# loopback addresses, look-ups with AI_ADDRCONFIG would fail.
OWN_ADDRESS: dict[int, Address] = {4: IPv4Address("192.0.0.8"), 6: IPv6Address("fd70:6c75:6773::1")}
DNS_PORT = 53

_LO, _OUR_TABLE, _LOCAL_TABLE = 1, 100, 255
_FAMILY = {4: AF_INET, 6: AF_INET6}
_ETHERNET_TYPE = {4: 0x0800, 6: 0x86DD}

# These are named as in Linux's headers.
NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 0x1, 0x4, 0x400
RTM_NEWADDR, RTM_NEWROUTE, RTM_NEWRULE, RTM_DELRULE = 20, 24, 32, 33
RTM_NEWQDISC, RTM_NEWTFILTER = 36, 44
IFA_LOCAL, IFA_F_NODAD = 2, 2
RTA_OIF, RTN_UNICAST, RTN_LOCAL, RTPROT_STATIC, RT_SCOPE_LINK = 4, 1, 2, 4, 253
FRA_DST, FRA_SRC, FRA_PRIORITY, FRA_FWMARK, FRA_IP_PROTO, FRA_DPORT_RANGE = 1, 2, 6, 10, 22, 24
FR_ACT_TO_TBL, FR_ACT_UNREACHABLE = 1, 7
TCA_KIND, TCA_OPTIONS, TCA_BPF_OPS_LEN, TCA_BPF_OPS, TCA_BPF_FLAGS = 1, 2, 4, 5, 8
TCA_BPF_FLAG_ACT_DIRECT = 1
CLSACT_HANDLE, TC_H_CLSACT, CLSACT_INGRESS = 0xFFFF0000, 0xFFFFFFF1, 0xFFFFFFF2

_HEADER = struct.Struct("IHHII")
_TCP = {FRA_IP_PROTO: bytes([socket.IPPROTO_TCP])}


def route_ipv4(netlink: socket.socket) -> None:
    """Take in all TCP, and DNS over UDP. Anything else stays unreachable.

        ip address add OWN dev lo
        ip route add default dev lo table OURS
        ip rule add ipproto udp dport 53 table OURS
        ip rule add ipproto tcp table OURS

    What is sent to `lo` arrives, whatever its address. But that address is not a local one, so only
    a transparent socket can reply from it: not Linux's reset, nor a listener of the child's.
    """
    _add_address(netlink, OWN_ADDRESS[4])
    _add_default_route(netlink, AF_INET, RTN_UNICAST)
    ports = struct.pack("HH", DNS_PORT, DNS_PORT)
    dns = {FRA_IP_PROTO: bytes([socket.IPPROTO_UDP]), FRA_DPORT_RANGE: ports}
    _add_rule(netlink, AF_INET, 10, _OUR_TABLE, dns)
    _add_rule(netlink, AF_INET, 11, _OUR_TABLE, _TCP)


def route_ipv6(netlink: socket.socket) -> None:
    """Take in all TCP. IPv6 lets Linux reply from any address, so rules have to stop the replies.

    ip -6 rule add from ::1 table local
    ip -6 rule add fwmark OURS table local
    ip -6 rule add to OWN ipproto tcp unreachable
    ip -6 rule add table local
    ip -6 rule delete priority 0
    ip -6 address add OWN dev lo
    ip -6 route add local default dev lo table OURS
    ip -6 rule add ipproto tcp table OURS
    """
    _add_rule(netlink, AF_INET6, 1, _LOCAL_TABLE, {FRA_SRC: IPv6Address("::1").packed})
    _add_rule(netlink, AF_INET6, 2, _LOCAL_TABLE, {FRA_FWMARK: _word(filters.OUR_MARK)})
    _add_rule(netlink, AF_INET6, 3, None, {FRA_DST: OWN_ADDRESS[6].packed, **_TCP})
    _add_rule(netlink, AF_INET6, 4, _LOCAL_TABLE, {})
    _request(netlink, RTM_DELRULE, struct.pack("B11x", AF_INET6), {FRA_PRIORITY: _word(0)})
    _add_address(netlink, OWN_ADDRESS[6])
    _add_default_route(netlink, AF_INET6, RTN_LOCAL)
    _add_rule(netlink, AF_INET6, 10, _OUR_TABLE, _TCP)


def drop_loopback_resets(netlink: socket.socket, localhost: Address) -> None:
    """Keep a closed loopback port from refusing. Routes can't tell its reset from a real reply.

    tc qdisc add dev lo clsact
    tc filter add dev lo ingress bpf direct-action bytecode PROGRAM
    """
    queue = struct.pack("4xiIII", _LO, CLSACT_HANDLE, TC_H_CLSACT, 0)
    _request(netlink, RTM_NEWQDISC, queue, {TCA_KIND: b"clsact\0"})
    program = filters.drop_closed_port_resets(localhost)
    options = {
        TCA_BPF_OPS_LEN: struct.pack("H", len(program) // filters.INSTRUCTION.size),
        TCA_BPF_OPS: program,
        TCA_BPF_FLAGS: _word(TCA_BPF_FLAG_ACT_DIRECT),
    }
    priority, protocol = localhost.version, socket.htons(_ETHERNET_TYPE[localhost.version])
    header = struct.pack("4xiIII", _LO, 0, CLSACT_INGRESS, priority << 16 | protocol)
    _request(netlink, RTM_NEWTFILTER, header, {TCA_KIND: b"bpf\0", TCA_OPTIONS: _pack(options)})


def _add_address(netlink: socket.socket, address: Address) -> None:
    family = _FAMILY[address.version]
    header = struct.pack("BBBxI", family, address.max_prefixlen, IFA_F_NODAD, _LO)
    _request(netlink, RTM_NEWADDR, header, {IFA_LOCAL: address.packed})


def _add_default_route(netlink: socket.socket, family: int, kind: int) -> None:
    header = struct.pack("B3xBBBB4x", family, _OUR_TABLE, RTPROT_STATIC, RT_SCOPE_LINK, kind)
    _request(netlink, RTM_NEWROUTE, header, {RTA_OIF: _word(_LO)})


def _add_rule(
    netlink: socket.socket, family: int, priority: int, table: int | None, match: dict[int, bytes]
) -> None:
    """Send what matches to a routing table. With no table, it is unreachable."""
    prefix_lengths = (8 * len(match.get(end, b"")) for end in (FRA_DST, FRA_SRC))
    action = FR_ACT_TO_TBL if table else FR_ACT_UNREACHABLE
    header = struct.pack("BBBxB2xB4x", family, *prefix_lengths, table or 0, action)
    _request(netlink, RTM_NEWRULE, header, {FRA_PRIORITY: _word(priority), **match})


def _request(
    netlink: socket.socket, kind: int, header: bytes, attributes: dict[int, bytes]
) -> None:
    body = header + _pack(attributes)
    flags = NLM_F_REQUEST | NLM_F_ACK
    if kind != RTM_DELRULE:
        flags |= NLM_F_CREATE
    netlink.send(_HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body)
    (status,) = struct.unpack_from("i", netlink.recv(4096), _HEADER.size)
    if status:
        raise OSError(-status, os.strerror(-status))


def _pack(attributes: dict[int, bytes]) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )


def _word(number: int) -> bytes:
    return struct.pack("I", number)
