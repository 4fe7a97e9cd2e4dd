"""Fuzz the cutting of bytes into lines, and their decoding. `json` is the reference."""

import json
import random
import re

from supervisor.ipc import messages as m
from supervisor.ipc.backpressure import BufferBudget
from supervisor.ipc.framing import EDGE_BYTES, DroppedLine, Framer
from supervisor.text import has_more_values
from tests.fuzz.mutation import pieces

MAX_BYTES, MAX_NESTING = 1500, 6
SEEDS = [
    b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"b":[1]}}}\n',
    b'{"jsonrpc":"2.0","method":"note","params":null}\r\n{"jsonrpc":"2.0","id":"x","result":{}}\n',
    rb'{"result":{"text":"\\\"[[ \ud83d\ude00 \\ud83d \ud83d"},"jsonrpc":"2.0","id":7}' + b"\n",
    b'{"jsonrpc":"2.0","id":-2,"error":{"code":-1,"message":"caf\xc3\xa9","data":[[[[[1]]]]]}}\n',
    b'[{"jsonrpc":"2.0","id":1,"result":null},{"jsonrpc":"2.0","method":"ping","id":2},3]\n',
    b'\xef\xbb\xbf{"level":"info","id":4}\n{"jsonrpc":"2.0","id":3,"result":"%s"}' % (b"x" * 1464),
]
WORDS = ["[[[", "]]]", '{"a":', '\\"', "\\\\", ',"id":5', '"id":null,', "NaN", "-0", "1.0"]


def check(data):
    lines = _frame([data])
    cut = _frame(pieces(data, random.Random(data)))
    # A line that passes both caps may be dropped for either.
    assert [_edges(line) for line in cut] == [_edges(line) for line in lines]
    accepted = False
    for line, sent in zip(lines, data.split(b"\n"), strict=True):
        messages = list(m.decode(line))
        if isinstance(line, DroppedLine):
            assert _edges(line) == (sent[:EDGE_BYTES], sent[-EDGE_BYTES:])
            assert [type(message) for message in messages] == [m.InvalidMessage]
        else:
            assert line == sent
            assert len(line) <= MAX_BYTES
        _check_size(sent, isinstance(line, DroppedLine))
        for message in [*messages, *(m.decode(sent) if isinstance(line, DroppedLine) else ())]:
            _check_onward(message)
        if len(messages) == 1 and not isinstance(messages[0], m.InvalidMessage):
            _check_reading(sent, messages[0])
            accepted = True
    return accepted


def _frame(chunks):
    budget = BufferBudget(10**9)
    framer, lines = Framer(MAX_BYTES, MAX_NESTING, budget), []
    for chunk in chunks:
        lines += framer.feed(chunk)
        assert 0 <= budget.used <= MAX_BYTES
    lines.append(framer.finish())
    assert budget.used == 0
    return lines


def _edges(line):
    return (line.head, line.tail) if isinstance(line, DroppedLine) else line


def _check_size(sent, is_dropped):
    try:
        value = json.loads(sent.decode(), object_pairs_hook=lambda pairs: [v for _, v in pairs])
        depth, count = _measure(value)
    except (ValueError, RecursionError):
        return
    assert is_dropped == (len(sent) > MAX_BYTES or depth > MAX_NESTING)
    assert count < 2 or has_more_values(sent, count - 2)
    assert not has_more_values(sent, 2 * count)


def _measure(value):
    if not isinstance(value, list):
        return 0, 1
    inner = [_measure(element) for element in value]
    return 1 + max((d for d, _ in inner), default=0), 1 + sum(count for _, count in inner)


def _check_reading(sent, message):
    theirs = json.loads(sent.replace(b"\r", b" ").removeprefix(b"\xef\xbb\xbf").strip())
    theirs = theirs[0] if isinstance(theirs, list) else theirs
    for name in ("id", "method"):
        wanted = theirs.get(name)
        if isinstance(wanted, str):
            wanted = re.sub("[\ud800-\udfff]", "\ufffd", wanted)
        assert getattr(message, name, None) == wanted


def _check_onward(message):
    """What we pass on is one line of JSON to any reader, and the same message to us."""
    match message:
        case m.Request():
            line = m.encode_request(message.id, message.method, message.params)
        case m.Notification():
            line = m.encode_notification(message.method, message.params)
        case m.Reply():
            line = m.encode_reply(message.id, message.outcome)
        case _:
            line = m.encode_reply(message.id, message.error)
    assert len(line.splitlines()) == 1
    if len(line) <= MAX_BYTES and line.count(b"[") < 400:
        json.loads(line.decode(), parse_constant=int)
        assert isinstance(message, m.InvalidMessage) or list(m.decode(line)) == [message]
