"""Cutting a stream into lines, and decoding the lines as messages."""

import itertools
import json
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisor.ipc import BufferBudget, Error, InvalidMessage, Notification, Request, as_sent_id
from supervisor.ipc.backpressure import SMALL_MESSAGE_BYTES
from supervisor.ipc.framing import EDGE_BYTES, DroppedLine, Framer
from supervisor.ipc.messages import Reply, decode, encode_reply, encode_request

ids = st.integers(-(2**62), 2**62) | st.text(max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def frame(stream, size, max_bytes=10_000, nesting=200, budget=None):
    framer = Framer(max_bytes, nesting, budget or BufferBudget(10**9))
    chunks = (stream[start : start + size] for start in range(0, len(stream), size))
    return [line for chunk in chunks for line in framer.feed(chunk)]


def messages(stream, **caps):
    return [message for line in frame(stream, 4096, **caps) for message in decode(line)]


@given(st.lists(st.text("ab \ré", max_size=30).map(str.encode)), st.integers(1, 50))
def test_lines_come_out_whole_or_dropped_however_the_stream_is_cut(lines, size):
    budget = BufferBudget(10**9)
    found = frame(b"".join(line + b"\n" for line in lines), size, max_bytes=20, budget=budget)
    assert [None if isinstance(each, DroppedLine) else each for each in found] == [
        line if len(line) <= 20 else None for line in lines
    ]
    assert budget.used == 0


@given(st.binary(max_size=3000).filter(lambda line: b"\n" not in line), st.integers(1, 700))
def test_a_dropped_line_keeps_exactly_its_edges(filler, size):
    line = b"x" * 40 + filler
    [dropped] = frame(line + b"\n", size, max_bytes=30)
    assert (dropped.head, dropped.tail) == (line[:EDGE_BYTES], line[-EDGE_BYTES:])


@given(st.lists(st.tuples(ids, values)), st.integers(1, 50))
def test_what_is_encoded_is_decoded(pairs, size):
    stream = b"".join(encode_request(id, "m", [v]) + encode_reply(id, v) for id, v in pairs)
    found = [message for line in frame(stream, size) for message in decode(line)]
    assert [(each.id, json.loads(bytes(each.params))[0]) for each in found[::2]] == pairs
    assert [(each.id, json.loads(bytes(each.outcome))) for each in found[1::2]] == pairs


@given(st.binary() | st.text('{}[]",:\\ 1idjsonrpcult\n').map(str.encode), st.integers(1, 50))
def test_after_any_garbage_the_next_message_is_read(garbage, size):
    stream = garbage + b"\n" + encode_reply(7, {})
    found = [each for line in frame(stream, size, max_bytes=50) for each in decode(line)]
    assert (found[-1].id, bytes(found[-1].outcome)) == (7, b"{}")


@given(ids, st.permutations(["jsonrpc", "id", "result"]), st.sampled_from([None, (",", ":")]))
def test_the_id_of_an_oversized_reply_is_found_in_any_order_of_members(id, order, separators):
    members = {"jsonrpc": "2.0", "id": id, "result": {"id": 1, "pad": "x" * 2000, "z": {"id": 2}}}
    line = json.dumps({key: members[key] for key in order}, separators=separators).encode()
    [found] = messages(line + b"\n", max_bytes=1000)
    assert (found.id, found.is_request) == (id, False)


@pytest.mark.parametrize("size", [1, 64, 10_000])
def test_nesting_passes_at_its_limit_and_not_past_it(size):
    at, past = (b"[" * depth + b'"[[["' + b"]" * depth for depth in (200, 201))
    kept, dropped = frame(at + b"\n" + past + b"\n", size)
    assert kept == at
    assert "deeper than 200" in dropped.reason


def test_a_spent_budget_drops_large_lines_but_never_small_ones():
    stream = b"x" * (2 * SMALL_MESSAGE_BYTES) + b"\nsmall\n"
    assert frame(stream, SMALL_MESSAGE_BYTES, 10**6, budget=BufferBudget(3 * SMALL_MESSAGE_BYTES))[
        0
    ] == b"x" * (2 * SMALL_MESSAGE_BYTES)
    dropped, small = frame(stream, SMALL_MESSAGE_BYTES, 10**6, budget=BufferBudget(1))
    assert "buffered_bytes" in dropped.reason
    assert small == b"small"


def test_an_endless_line_holds_no_memory():
    budget = BufferBudget(10**9)
    framer = Framer(1000, 200, budget)
    for chunk in itertools.repeat(b"x" * 600, 100):
        assert list(framer.feed(chunk)) == []
        assert budget.used <= 1000


def test_a_result_is_kept_byte_for_byte():
    result = b'{"n": 1.10, "big": 123456789012345678901234567890, "e": "\\u00e9", "new": []}'
    [reply] = decode(b'{"jsonrpc":"2.0","id":1,"result":' + result + b"}")
    assert bytes(reply.outcome) == result


def test_a_carriage_return_cannot_smuggle_a_message_inside_a_result():
    result = b'{"a":\r{"jsonrpc":"2.0","id":9,"result":{}}\r}'
    assert len(encode_reply(1, {}).splitlines()) < len(result.splitlines())
    [reply] = decode(b'{"id":1,"result":' + result + b"}\r")
    assert len(encode_reply(1, reply.outcome).splitlines()) == 1


@pytest.mark.parametrize("result", [b'"\xff\xfe"', b"NaN", b'{"a":'])
def test_a_reply_that_cannot_be_passed_on_still_names_its_request(result):
    [found] = decode(b'{"jsonrpc":"2.0","id":5,"result":' + result + b"}")
    assert (type(found), found.id) == (InvalidMessage, 5)


@pytest.mark.parametrize("line", [b"starting", b"42", b"\xff\xfe", b'{"id":5,"level":"info"}'])
def test_noise_names_no_request(line):
    [found] = decode(line)
    assert (type(found), found.id) == (InvalidMessage, None)


def test_a_batch_past_its_limit_is_told_so():
    fits, refused = (next(decode(b'[{"method":"a"}'.ljust(n) + b"]")) for n in (262143, 262144))
    assert type(fits) is Notification
    assert "a batch may have 262144 bytes" in refused.error.message


def test_a_batch_a_bom_and_null_parameters_are_read():
    batch = b'\xef\xbb\xbf[{"id":0,"method":"a","params":null},{"method":"b"},{"id":1,"result":1}]'
    found = list(decode(batch))
    assert list(map(type, found)) == [Request, Notification, Reply]
    assert bytes(found[0].params) == b"{}"


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a"])).map("".join))
def test_half_a_surrogate_pair_becomes_a_replacement_character(text):
    [reply] = decode(json.dumps({"id": 1, "result": text}).encode())
    expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    assert json.loads(bytes(reply.outcome)) == expected


@pytest.mark.parametrize(
    "members",
    [
        '"id": 1, "method": "m", "params": {"a": 1}',
        '"method": "m", "params": {"a": 1}',
        '"id": 1, "result": {"a": 1}',
        '"id": 1, "error": {"code": 1, "message": "", "data": {"a": 1}}',
    ],
)
def test_a_message_keeps_its_line_alive_only_if_little_else_is_on_it(members):
    def read(padding):
        line = b'{"padding": "%s", %s}' % (b"x" * padding, members.encode())
        before = sys.getrefcount(line)
        [message] = decode(line)
        return message, sys.getrefcount(line) > before

    (plain, is_plain_kept), (padded, is_padded_kept) = read(0), read(2000)
    assert (padded, is_plain_kept, is_padded_kept) == (plain, True, False)


def test_an_id_counts_against_the_budget():
    [request] = decode(encode_request("x" * 5000, "m", {}))
    assert request.weight > 5000


@pytest.mark.parametrize("id", [b"5", b"5.0", b'"5"'])
@pytest.mark.parametrize("outcome", [b'"result":{}', b'"error":{"code":1,"message":""}'])
def test_a_reply_may_change_the_type_of_its_id(id, outcome):
    [reply] = decode(b'{"id":%s,%s}' % (id, outcome))
    assert isinstance(reply, Reply)
    assert repr(as_sent_id(reply.id)) == "5"


@pytest.mark.parametrize(
    "members",
    [
        b'"id":5.5,"result":{}',
        b'"id":true,"result":{}',
        b'"id":1e999,"result":{}',
        b'"id":5.0,"method":"ping"',
        b'"id":5,"error":{"code":"1","message":""}',
        b'"id":5.0,"error":{"code":1.0,"message":""}',
        b'"id":5,"error":"null","result":{}',
    ],
)
def test_no_other_change_of_type_is_forgiven(members):
    [message] = decode(b"{%s}" % members)
    assert isinstance(message, InvalidMessage)


@pytest.mark.parametrize("id", ["05", "+5", " 5", "5\n", "5.0", "\u0665"])
def test_only_our_own_spelling_is_an_echo_of_an_id(id):
    assert as_sent_id(id) == id


def test_an_error_with_empty_data_encodes_as_one_without():
    empty, full = msgspec.Raw(), Error(1, "m", msgspec.Raw(b"2"))
    for error in Error(1, "m"), Error(1, "m", empty), msgspec.structs.replace(full, data=empty):
        assert json.loads(encode_reply(1, error))["error"] == {"code": 1, "message": "m"}
    assert json.loads(encode_reply(1, full))["error"]["data"] == 2
