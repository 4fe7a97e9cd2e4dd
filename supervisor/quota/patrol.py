"""The round of all children, ten times a second. An idle one costs a reading of its CPU clock."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from supervisor.quota.beat import Beat
from supervisor.quota.census import Census

PAUSE = 0.1
# For a process that the last census missed, in a tree whose known members have slept since.
CENSUS_SECONDS = 5.0


class Post(Protocol):
    def needs_a_look(self, now: float) -> bool: ...
    def regroup(self, trees: Mapping[int, Mapping[int, int]]) -> None: ...
    def look(self) -> None: ...


class Patrol:
    def __init__(self) -> None:
        self._posts: set[Post] = set()
        self._census = Census()
        self._census_due = 0.0
        self._beat = Beat("patrol", PAUSE, self._round, lambda: self._posts)

    def add(self, post: Post) -> None:
        self._posts.add(post)
        self._beat.wake()

    def discard(self, post: Post) -> None:
        self._posts.discard(post)

    def _round(self) -> None:
        # Listed before the census, which has then seen the processes of them all.
        posts, now = list(self._posts), time.monotonic()
        stirred = [post for post in posts if post.needs_a_look(now)]
        with suppress(OSError):
            if now >= self._census_due or (stirred and self._census.is_behind()):
                self._census.take()
                self._census_due = now + CENSUS_SECONDS
                for post in posts:
                    post.regroup(self._census.trees)
        for post in stirred:
            with suppress(OSError):
                post.look()
