"""One child in one life of the daemon. Each line that the log has of it must be expected."""

import math
import os
import re
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

import psutil
import trio

from bench.soak.cast import Role
from bench.soak.findings import PATIENCE, BreachError
from bench.soak.ledger import Request
from bench.soak.policy import History, Span

if TYPE_CHECKING:
    from bench.soak.run import Soak

# On a busy machine a process's pipes can close well before its exit is known.
CLOSED = "it closed its stdin or stdout"
REFUSED = "it did not start"
# A longer cool-down is cut short with `restore`.
LONGEST_WAIT = 0.5


class News(NamedTuple):
    kind: str
    message: str
    heard: float

    @property
    def wait(self) -> float:
        found = re.search(r"next try in (\S+) s", self.message)
        return float(found[1]) if found else math.inf


class Member:
    def __init__(self, role: Role, soak: "Soak") -> None:
        self.role, self.soak = role, soak
        self.data = soak.stage.data(role)
        self.history = History()
        self.provoked = time.monotonic()
        # The process's own name for itself, and the daemon's.
        self.life, self._pid = "", 0
        self._news: deque[News] = deque()
        self._stirred = trio.Event()

    def hear(self, kind: str, message: str) -> None:
        if self.role.group == "control" and (kind != "running" or self._pid):
            self.soak.findings.add("control-error", f"{self.role.name} {kind}: {message}")
        self._news.append(News(kind, message, time.monotonic()))
        self._stirred.set()

    def send(self, order: str = "", **arguments: str) -> Request:
        agent = self.soak.agents[self.role.number % len(self.soak.agents)]
        order_for_it = {"order": order, "life": self.life} if order else {}
        return agent.call(self.role, **order_for_it, **arguments)

    async def reply_to(self, request: Request) -> str:
        with trio.move_on_after(PATIENCE):
            await request.done.wait()
            return request.text
        raise BreachError("lost-reply", f"request {request.serial} is unanswered")

    async def obey(self, order: str) -> Request:
        """Have the present process carry out an order, and say that it has."""
        text = await self.reply_to(request := self.send(order))
        if not text.endswith(f" {self.life} {order}"):
            raise BreachError("no-effect", f"the order was answered with {text!r}")
        return request

    def signal(self, number: signal.Signals) -> None:
        """The descriptor pins the process first, so that what is checked is what is signalled."""
        program = str(self.soak.stage.root(self.role) / "subject.py")
        with suppress(ProcessLookupError, psutil.Error), ExitStack() as fds:
            fds.callback(os.close, pinned := os.pidfd_open(self._pid))
            if program in psutil.Process(self._pid).cmdline():
                signal.pidfd_send_signal(pinned, number)
                return
        raise BreachError("unprovoked-exit", f"process {self._pid} is said to run, and is gone")

    async def start(self) -> None:
        """Its first process, or the first after a reload."""
        self.history = History()
        self.send()
        await self._greet(await self._take("stayed-down"))

    def check_peace(self) -> None:
        if self._news:
            raise BreachError("unprovoked-exit", f"{self.role.name}: {self._news[0]}")

    async def recover(self, cause: str, dooms: int = 0, mend: Callable[[], None] | None = None):
        """Follow it from a crash to its next good reply. Returns whether it was ejected.

        `dooms` handshakes are to fail on the way. With `mend`, launches are to be refused until
        that is called.
        """
        tally, ejections = self.soak.outcomes, []
        news = await self._take("no-effect")
        ejections.append(await self._judge(news, cause, self.history.crashed))
        is_mended = mend is None
        while (news := await self._take("stayed-down")).kind != "running":
            if mend and news.kind == "ejected" and news.message.startswith(REFUSED):
                if not self.history.was_refused(news.wait):
                    raise BreachError("against-policy", f"{news} after {self.history}")
                tally["ejected for a refused launch"] += 1
                mend()
                is_mended = True
                await self._hasten(news)
            elif (dooms := dooms - 1) >= 0:
                failed = self.history.failed_to_start
                ejections.append(await self._judge(news, "exit status 7", failed))
            else:
                raise BreachError("unprovoked-exit", str(news))
        if not is_mended:
            raise BreachError("escaped", "it was launched through a symlink that leads outside")
        if dooms:
            raise BreachError("no-effect", f"it runs, with {dooms} handshakes yet to fail")
        await self._greet(news)
        was_ejected = bool(mend) or any(ejections)
        tally["came back after an ejection" if was_ejected else "recovered"] += 1
        return was_ejected

    async def _judge(self, exit: News, cause: str, failure: Callable[..., bool]) -> bool:
        if exit.kind != "exited" or not re.search(f"{cause}|{CLOSED}", exit.message):
            raise BreachError("no-effect", f"expected an exit for {cause!r}, and heard {exit}")
        # An immediate restart has no line of its own.
        news = await self._peek("stayed-down")
        is_answer = news.kind in ("backoff", "ejected") and not news.message.startswith(REFUSED)
        answer = self._news.popleft().kind if is_answer else "restart"
        before, at = str(self.history), Span(self.provoked, exit.heard)
        if not failure(at, answer, news.wait):
            raise BreachError("against-policy", f"{answer} ({news.message}) at {at} after {before}")
        self.soak.outcomes[_OUTCOMES[answer]] += 1
        if answer == "ejected":
            await self._hasten(news)
        return answer == "ejected"

    async def _hasten(self, ejection: News) -> None:
        if ejection.wait > LONGEST_WAIT:
            await self.soak.daemon.command("restore", plugin=self.role.name)

    async def _greet(self, news: News) -> None:
        if not (found := re.match(r"pid (\d+), sandbox (\w+)", news.message)):
            raise BreachError("unprovoked-exit", f"{self.role.name}: {news}")
        self._pid = int(found[1])
        self.soak.tiers.add(found[2])
        self.history.started(Span(self.provoked, news.heard))
        for _ in range(PATIENCE if self.role.group == "sleeper" else 1):
            text = await self.reply_to(request := self.send())
            if request.fate == "answered" and text.split()[2] != self.life:
                self.life = text.split()[2]
                return
        raise BreachError("stayed-down", f"{self.role.name} is said to run anew, and says {text!r}")

    async def _peek(self, rule: str) -> News:
        with trio.move_on_after(PATIENCE):
            while not self._news:
                self._stirred = trio.Event()
                await self._stirred.wait()
            return self._news[0]
        raise BreachError(rule, f"nothing was heard of {self.role.name} for {PATIENCE} s")

    async def _take(self, rule: str) -> News:
        await self._peek(rule)
        return self._news.popleft()


_OUTCOMES = {
    "restart": "restarted at once",
    "backoff": "restarted after a backoff",
    "ejected": "ejected for failing",
}
