"""Two JSON-RPC peers on real pipes."""

import json
import os
from contextlib import suppress

import pytest
import trio
from msgspec import Raw
from trio.testing import wait_all_tasks_blocked

from supervisor.ipc import BufferBudget, Deadline, Error, NoReply, Peer, PeerLimits, Valve, Wire

LIMITS = PeerLimits(message_bytes=2**20, nesting=200, in_flight=4)
NOT_A_REPLY = "it is neither a request nor a reply to one"


class EchoPeer:
    """A peer on real pipes. It echoes, waits, or asks back, as the method says."""

    def __init__(self, read_fd, write_fd):
        self.read_fd = read_fd
        self.intake = Valve()
        self.wire = Wire(read_fd, write_fd, 1000, BufferBudget(10**7), Valve())
        self.peer = Peer(self.wire, self, LIMITS, self.intake)
        self.release = trio.Event()
        self.received = []
        self.cancelled = 0
        self.abandoned = []

    def start(self, nursery):
        nursery.start_soon(self.peer.read, nursery)
        nursery.start_soon(self.wire.pump)
        nursery.start_soon(self.peer.enforce_deadlines)

    async def on_request(self, request):
        if request.method == "wait":
            try:
                await self.release.wait()
            except trio.Cancelled:
                self.cancelled += 1
                raise
        if request.method == "ask back":
            return await self.peer.request("echo", request.params)
        return Error(7, "no") if request.method == "fail" else request.params

    def on_notification(self, notification):
        self.received.append(notification.method)

    def on_invalid_message(self, message):
        self.received.append(message.head)

    def on_abandon(self, id):
        self.abandoned.append(id)


@pytest.fixture
def ends():
    there, back = os.pipe(), os.pipe()
    yield EchoPeer(back[0], there[1]), EchoPeer(there[0], back[1])
    for fd in (*there, *back):
        with suppress(OSError):
            os.close(fd)


@pytest.fixture
async def talking(ends, nursery):
    for end in ends:
        end.start(nursery)
    return ends


def ask_later(nursery, peer, outcomes, method, params):
    async def ask():
        outcomes.append(await peer.request(method, params))

    nursery.start_soon(ask)


async def test_either_end_may_ask_even_while_it_is_being_asked(talking):
    for end in talking:
        assert bytes(await end.peer.request("ask back", [1])) == b"[1]"
        assert await end.peer.request("fail", {}) == Error(7, "no")


@pytest.mark.parametrize(
    ("members", "outcome"),
    [
        (b'"id":"1","result":7', Raw(b"7")),
        (b'"id":1.0,"result":7', Raw(b"7")),
        (b'"id":"1","error":{"code":7,"message":"no"}', Error(7, "no")),
        (b'"id":"1"', NoReply("its reply was refused: " + NOT_A_REPLY, reached=True)),
    ],
)
async def test_a_reply_counts_though_its_id_has_changed_type(ends, nursery, members, outcome):
    ours, theirs = ends
    ours.start(nursery)
    outcomes = []
    ask_later(nursery, ours.peer, outcomes, "echo", {})
    await wait_all_tasks_blocked()
    for other_id in (b'"2"', b'"one"', b"1.5", b"true", b'"%s"' % (b"1" * 5000)):
        theirs.wire.send(b'{"jsonrpc":"2.0","id":%s,"result":0}\n' % other_id)
    theirs.wire.send(b'{"jsonrpc":"2.0",%s}\n' % members)
    await wait_all_tasks_blocked()
    assert outcomes == [outcome]


async def test_a_message_larger_than_the_pipe_arrives_and_leaves_no_bytes_counted(talking):
    text = "é" * 300_000
    assert json.loads(bytes(await talking[0].peer.request("echo", [text]))) == [text]
    assert [end.wire.budget.used for end in talking] == [0, 0]


async def test_a_cancelled_request_reports_its_id_and_its_late_reply_is_dropped(talking):
    ours, theirs = talking
    with trio.move_on_after(0.01):
        await ours.peer.request("wait", ["late"])
    theirs.release.set()
    assert bytes(await ours.peer.request("wait", ["next"])) == b'["next"]'
    assert (ours.abandoned, ours.peer.replies_received, ours.received) == ([1], 2, [])


async def test_a_request_cancelled_by_its_id_stops_and_gets_no_reply(talking, nursery):
    ours, theirs = talking
    outcomes = []
    await ours.peer.request("echo", {})
    ask_later(nursery, ours.peer, outcomes, "wait", {})
    await wait_all_tasks_blocked()
    theirs.peer.cancel(2)
    assert bytes(await ours.peer.request("echo", [3])) == b"[3]"
    assert (theirs.cancelled, outcomes, theirs.wire.budget.used) == (1, [], 0)


async def test_one_request_past_the_limit_in_flight_is_refused_at_once(talking, nursery):
    ours, theirs = talking
    outcomes = []
    for _ in range(LIMITS.in_flight + 1):
        ask_later(nursery, ours.peer, outcomes, "wait", {})
    await wait_all_tasks_blocked()
    assert ["calls_in_flight" in outcome.message for outcome in outcomes] == [True]
    theirs.release.set()
    await wait_all_tasks_blocked()
    assert list(map(bytes, outcomes[1:])) == [b"{}"] * LIMITS.in_flight


async def test_requests_wait_while_the_other_end_does_not_read(ends, nursery):
    ours, theirs = ends
    ours.start(nursery)
    outcomes = []
    for _ in range(3):
        ask_later(nursery, ours.peer, outcomes, "echo", ["x" * 200_000])
    await wait_all_tasks_blocked()
    assert ours.wire.bytes_accepted < 201_000
    ours.peer.notify("progress", {}, droppable=True)
    ours.peer.notify("cancelled", {})
    theirs.wire._backlog_bytes = 10**6
    theirs.start(nursery)
    await wait_all_tasks_blocked()
    assert (len(outcomes), theirs.received) == (3, ["cancelled"])


async def test_a_shut_intake_holds_messages_back_until_it_opens(talking):
    ours, theirs = talking
    theirs.intake.shut()
    ours.peer.notify("a", {})
    await wait_all_tasks_blocked()
    assert theirs.received == []
    theirs.intake.open()
    await wait_all_tasks_blocked()
    assert theirs.received == ["a"]


@pytest.mark.parametrize(
    ("reader_is_gone", "reached"), [(True, [True, False]), (False, [True] * 2)]
)
async def test_a_request_counts_as_unread_only_when_no_one_can_read_it_any_more(
    ends, nursery, reader_is_gone, reached
):
    ours, theirs = ends
    first, second = [], []
    ask_later(nursery, ours.peer, first, "echo", {})
    await wait_all_tasks_blocked()
    os.read(theirs.read_fd, 1)
    ask_later(nursery, ours.peer, second, "echo", {})
    await wait_all_tasks_blocked()
    if reader_is_gone:
        os.close(theirs.read_fd)
    ours.peer.close("it died")
    await wait_all_tasks_blocked()
    assert first + second == [NoReply("it died", each, closed=True) for each in reached]
    assert await ours.peer.request("echo", {}) == NoReply("it died", False, closed=True)


async def test_each_request_ends_at_its_own_deadline_even_a_moved_one(
    autojump_clock, ends, nursery
):
    ours, _ = ends
    ours.start(nursery)
    ended = {}

    async def ask(name, deadline, size=1):
        outcome = await ours.peer.request("echo", ["x" * size], deadline)
        ended[name] = trio.current_time(), outcome.timed_out, outcome.reached

    moved = Deadline(10)
    for request in (("moved", moved), ("early", Deadline(5)), ("big", Deadline(20), 10**5)):
        nursery.start_soon(ask, *request)
        await trio.sleep(1)
    moved.at = 30
    await ask("behind a full pipe", Deadline(7))
    await trio.sleep(100)
    assert ended == {
        "early": (5, True, True),
        "behind a full pipe": (7, True, False),
        "big": (20, True, True),
        "moved": (30, True, True),
    }
    assert ours.abandoned == [2, 3, 1]
