"""The round of all children, ten times a second. An idle one costs a reading of its CPU clock."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from supervisor.quota.polling import PollingThread
from supervisor.quota.proc_scan import ProcScan

PAUSE = 0.1
# For a process that the last census missed, in a tree whose known members have slept since.
CENSUS_SECONDS = 10.0
# Children that have not run for this long take turns, so many a round: any number cost the same.
DOZING_SECONDS, DOZERS = 3.0, 40


class Monitored(Protocol):
    def needs_a_look(self, now: float) -> bool: ...
    def regroup(self, trees: Mapping[int, Mapping[int, int]]) -> None: ...
    def look(self) -> None: ...


class ProcessMonitor:
    def __init__(self) -> None:
        self._posts: set[Monitored] = set()
        self._awake_until: dict[Monitored, float] = {}
        self._turns: deque[Monitored] = deque()
        self._census = ProcScan()
        self._census_due = 0.0
        self.beat = PollingThread("patrol", PAUSE, self._round, lambda: self._posts)

    def add(self, post: Monitored) -> None:
        self._posts.add(post)
        self._turns.appendleft(post)
        self.beat.wake()

    def discard(self, post: Monitored) -> None:
        self._posts.discard(post)

    def _round(self) -> None:
        now = time.monotonic()
        stirred = [post for post in self._due(now) if post.needs_a_look(now)]
        self._awake_until.update(dict.fromkeys(stirred, now + DOZING_SECONDS))
        # Listed before the census, which has then seen the processes of them all.
        posts = list(self._posts)
        with suppress(OSError):
            if now >= self._census_due or (stirred and self._census.is_behind()):
                self._census.take()
                self._census_due = now + CENSUS_SECONDS
                for post in posts:
                    post.regroup(self._census.trees)
        for post in stirred:
            with suppress(OSError):
                post.look()

    def _due(self, now: float) -> set[Monitored]:
        self._awake_until = {post: end for post, end in self._awake_until.items() if end > now}
        turn = {self._turns.popleft() for _ in range(min(DOZERS, len(self._turns)))} & self._posts
        self._turns.extend(turn)
        return turn | self._posts.intersection(self._awake_until)
