"""A model of the restart policy in docs/supervision.md, written apart from the kernel's.

The kernel's clock can't be read from outside. So each moment is known only as a span, from when the
soak caused it to when the soak saw it in the log. The kernel's answer to a failure is accepted if
it is right for some moment in that span.
"""

import math
from typing import NamedTuple

from attrs import frozen


@frozen
class Policy:
    """The soak's `[restart]` table."""

    max_crashes: int = 4
    window: float = 2.5
    max_failed_starts: int = 3
    first_backoff: float = 0.04
    max_backoff: float = 0.15
    cool_down: float = 0.2


POLICY = Policy()
DAY = 24 * 3600


class Span(NamedTuple):
    """The times between which something happened."""

    earliest: float
    latest: float


class RestartModel:
    """One child's failures, and the answers to them that the policy allows.

    Each method for a failure returns whether the kernel's `answer` and its `wait` are allowed. An
    answer is "restart", "backoff" or "ejected".
    """

    def __init__(self) -> None:
        self._crashes: list[Span] = []
        self._failed_starts = self._ejections = 0
        self._running = Span(0, 0)
        self._before_refusal: tuple[list[Span], int] | None = None

    def __str__(self) -> str:
        return str(vars(self))

    def started(self, at: Span) -> None:
        self._running, self._failed_starts = at, 0
        if self._before_refusal:
            self._crashes, self._ejections = self._before_refusal
            self._before_refusal = None

    def crashed(self, at: Span, answer: str, wait: float) -> bool:
        trials = {0} if at.latest - self._running.earliest >= POLICY.window else set()
        if at.earliest - self._running.latest < POLICY.window:
            trials.add(self._ejections)
        is_right = self._failed(at, 1, trials, answer, wait)
        if answer != "ejected":
            self._crashes.append(at)
        return is_right

    def failed_to_start(self, at: Span, answer: str, wait: float) -> bool:
        self._failed_starts += 1
        return self._failed(at, 0, {self._ejections}, answer, wait)

    def was_refused(self, wait: float) -> bool:
        self._before_refusal = self._before_refusal or (self._crashes, self._ejections)
        return self._ejected({self._ejections}, wait)

    def _failed(self, at: Span, new: int, trials: set[int], answer: str, wait: float) -> bool:
        """Check an answer. `new` is 1 for a crash, and 0 for a failed start.

        `trials` has each number of ejections in a row that may lie behind this process.
        """
        self._crashes = [old for old in self._crashes if at.earliest - old.latest < POLICY.window]
        surely = sum(at.latest - old.earliest < POLICY.window for old in self._crashes)
        counts = range(new + surely, new + len(self._crashes) + 1)
        cannot_start = self._failed_starts >= POLICY.max_failed_starts
        if answer == "ejected":
            is_too_many = cannot_start or counts[-1] >= POLICY.max_crashes
            return self._ejected(trials if is_too_many else trials - {0}, wait)
        self._ejections = 0
        failures = [count + self._failed_starts for count in counts if count < POLICY.max_crashes]
        return (
            0 in trials
            and not cannot_start
            and any(_is_right_delay(n, answer, wait) for n in failures)
        )

    def _ejected(self, trials: set[int], wait: float) -> bool:
        self._crashes, self._failed_starts = [], 0
        for earlier in trials:
            if math.isclose(wait, min(POLICY.cool_down * 2**earlier, DAY), rel_tol=0.01):
                self._ejections = earlier + 1
                return True
        return False


def _is_right_delay(failures: int, answer: str, wait: float) -> bool:
    if failures <= 1:
        return answer == "restart"
    delay = min(POLICY.first_backoff * 2 ** (failures - 2), POLICY.max_backoff)
    return answer == "backoff" and 0.74 * delay <= wait <= min(1.26 * delay, POLICY.max_backoff)
