"""What a child's DNS queries are answered, and what they can make plugsup look up."""

import socket
import struct
from ipaddress import ip_address

import pytest
import trio

from supervisor.egress import DeniedError, denials, name_server, names
from supervisor.egress.name_server import AAAA, MX, SRV, TXT, A
from tests.egress.mocks import PUBLIC, CannedServer, echo

ANY, NS, PTR = 255, 2, 12
PUBLIC_6 = "2606:2800:220:1::1"


def query(*labels, kind=A):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!HHH6x", 7, 0x100, 1) + name + struct.pack("!xHH", kind, 1)


async def ask(dialer, name, kind=A):
    """The reply's status, and the data of its records."""
    asked = query(*name.encode().split(b"."), kind=kind)
    reply = await name_server.answer(dialer, asked, name_server.TCP_BYTES)
    assert reply[:2] + reply[12 : len(asked)] == asked[:2] + asked[12:]
    records, rest = [], reply[len(asked) :]
    while rest:
        end = 12 + int.from_bytes(rest[10:12])
        records.append(rest[12:end])
        rest = rest[end:]
    return reply[3] & 0xF, records


async def address_of(dialer, name, kind=A):
    _, [packed] = await ask(dialer, name, kind)
    return ip_address(packed)


@pytest.fixture
def records_asked(monkeypatch):
    asked = []
    monkeypatch.setattr(name_server, "system_records", lambda *what: asked.append(what) or [])
    return asked


@pytest.mark.parametrize("kind", [A, AAAA, SRV, TXT, MX, NS, ANY])
@pytest.mark.parametrize("learns_ports", [False, True])
async def test_no_query_resolves_a_name_that_is_not_granted(net, records_asked, kind, learns_ports):
    dialer = net.dialer("api.test", "*.wild.test:22", "10.0.0.0/8:*")
    refused = ["data.api.test", "_data._tcp.api.test", "wild.test", "a.wild.test.other.test"]
    dialer.learns_ports = learns_ports
    for name in refused:
        assert await ask(dialer, name, kind) == (name_server.NO_SUCH_NAME, []) or learns_ports
    dialer.denials.report_held()
    assert (net.resolved, records_asked) == ([], [])
    assert [(each.host, each.port) for each in net.denials] == [(name, None) for name in refused]

    await ask(dialer, "A.wILd.test", kind)
    resolved = net.resolved + [name for name, _ in records_asked]
    assert resolved == ([] if kind in (NS, ANY) else ["a.wild.test"])


@pytest.mark.parametrize("first", [b"a.b", b"a\0", b"a b", b"\xff", b"::1"])
async def test_an_odd_label_is_no_name_even_under_a_wildcard(net, first):
    reply = await name_server.answer(net.dialer("*"), query(first, b"test"), 512)
    assert (reply[3] & 0xF, net.resolved) == (name_server.NO_SUCH_NAME, [])


async def test_a_broken_message_gets_an_error_or_nothing(net):
    dialer, whole = net.dialer("*"), query(b"api", b"test")
    broken = [whole[:size] for size in range(len(whole))]
    broken += [whole[:12] + b"\xc0\x0c\0\1\0\1", query(*[b"a" * 63] * 5), b"\0\7\x80" + whole[3:]]
    for message in broken:
        reply = await name_server.answer(dialer, message, 512)
        assert reply is None or reply[3] & 0xF == name_server.FORMAT_ERROR
    assert net.resolved == []


async def test_localhost_and_reverse_names_are_neither_resolved_nor_refusals(net):
    dialer = net.dialer()
    assert str(await address_of(dialer, "app.localhost")) == "127.0.0.1"
    assert await ask(dialer, "8.0.0.192.in-addr.arpa", PTR) == (name_server.NO_SUCH_NAME, [])
    dialer.denials.report_held()
    assert (net.resolved, net.denials) == ([], [])


async def test_only_public_addresses_are_told_and_a_stand_in_looks_public(net):
    net.own = ["93.184.216.1"]
    net.names |= {"lan.test": ["10.0.0.5"], "mixed.test": [PUBLIC, "::1"], "own.test": net.own}
    dialer = net.dialer("*.test")
    assert str(await address_of(dialer, "api.test")) == PUBLIC
    hidden = [await address_of(dialer, f"{name}.test") for name in ("lan", "mixed", "own")]
    assert all(each.is_global and each in names.STAND_IN_RANGES[0] for each in hidden)
    assert len(set(hidden)) == 3
    assert await ask(dialer, "mixed.test", AAAA) == (0, [])


async def test_the_address_that_was_answered_is_the_one_dialled(net):
    net.names["api.test"] = [PUBLIC_6, PUBLIC]
    net.serve(echo, 443)
    dialer = net.dialer("api.test")
    with pytest.raises(DeniedError):
        await dialer.connect(PUBLIC_6, 443)
    assert str(await address_of(dialer, "api.test", AAAA)) == PUBLIC_6
    net.names["api.test"] = ["10.0.0.5"]
    await dialer.connect(PUBLIC_6, 443)
    # There is no route for IPv6 here, so the other address of the same answer is used.
    assert net.dialed == [(PUBLIC_6, 443), (PUBLIC, 443)]


async def test_a_stand_in_is_never_dialled_and_avoids_granted_addresses(net):
    dialer = net.dialer("api.test", "29.0.0.0/8:*", "21.0.0.0/8:*")
    dialer.learns_ports = True
    with pytest.raises(DeniedError, match="other"):
        await dialer.connect(str(await address_of(dialer, "other.test")), 443)
    assert net.dialed == []
    net.names["lan.test"] = ["10.0.0.5"]
    assert await address_of(net.dialer("29.0.0.1", "*"), "lan.test") in names.STAND_IN_RANGES[1]


async def test_an_upstream_proxy_is_given_the_name_of_a_stand_in(net):
    upstream = net.serve(CannedServer(b"HTTP/1.1 200 OK\r\n\r\n"), 3128, "10.0.0.1")
    assert await ask(net.dialer("far.test"), "far.test") == (name_server.NO_SUCH_NAME, [])
    dialer = net.dialer("far.test", environ={"all_proxy": "http://10.0.0.1:3128"})
    stand_in = str(await address_of(dialer, "far.test"))
    await dialer.connect(stand_in, 443)
    _, to_be_sent_the_url = await dialer.connect_plain(stand_in, 80)
    assert to_be_sent_the_url is None
    assert [head.split()[1] for head in upstream.heads] == [b"far.test:443", b"far.test:80"]


async def test_queries_at_the_same_time_share_one_look_up(net):
    dialer, answers = net.dialer("*"), []

    async def note_answer(name):
        answers.append(await ask(dialer, name))

    async with trio.open_nursery() as nursery:
        for name in ["api.test", "none.test"] * 10:
            nursery.start_soon(note_answer, name)
    assert sorted(net.resolved) == ["api.test", "none.test"]
    assert sorted(answers) == [(0, [ip_address(PUBLIC).packed])] * 10 + [(3, [])] * 10


async def test_a_resolver_that_is_down_is_no_unknown_name(net):
    def down(name):
        raise socket.gaierror(socket.EAI_AGAIN, "down")

    assert await ask(net.dialer("*", resolve=down), "api.test") == (name_server.SERVER_FAILURE, [])


async def test_a_flood_of_names_is_forgotten_and_reported(net, monkeypatch):
    monkeypatch.setattr(names, "MAX_ADDRESSES", 10)
    dialer = net.dialer()
    dialer.learns_ports = True
    first, *_, last = [await address_of(dialer, f"n{n}.test") for n in range(denials.MAX_HELD + 5)]
    assert len(net.denials) == 5
    for address in first, last:
        assert not dialer.admit_directly(address, 22)
    assert [each.host for each in net.denials[5:]] == [str(first), f"n{denials.MAX_HELD + 4}.test"]


async def test_a_refused_look_up_is_reported_by_itself_if_no_connection_follows(
    net, nursery, autojump_clock
):
    dialer = net.dialer()
    dialer.learns_ports = True
    nursery.start_soon(dialer.denials.report_when_due)
    await ask(dialer, "alone.test")
    dialer.admit_directly(await address_of(dialer, "db.test"), 5432)
    await trio.sleep(2 * denials.HOLD_SECONDS)
    assert [each.grants for each in net.denials] == [("db.test:5432",), ("alone.test",)]


def test_the_addresses_that_a_real_reply_adds_are_left_out():
    service = b"\xc0\x0c" + struct.pack("!HHIH", SRV, 1, 60, 11) + bytes(6) + b"\2db\xc0\x0c"
    added = b"\2db\xc0\x0c" + struct.pack("!HHIH", A, 1, 60, 4) + bytes([10, 0, 0, 5])
    reply = struct.pack("!6H", 7, 0x8180, 1, 1, 0, 1) + query(b"test")[12:] + service + added
    assert name_server._answer_section(reply) == [service]
