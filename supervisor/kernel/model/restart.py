"""When a child is started, restarted and ejected. Pure: a record, a cause and a time go in.

                 START              READY
        idle ----------> starting ---------> running
                          ^  |  |              |
                    TIMER |  |  +---failure----+----too many----> ejected
                          |  v                 |                     |
                         backoff <---failure---+      TIMER, RESTORE: one trial

The first failure restarts at once, without passing through `backoff`. A trial lasts until the
child has run for a whole window; any failure before that ejects it again, for twice as long.
IDLE leads from `running` back to `idle`, and RESTART from anywhere to `starting`, with a clean
record. STOP leads from everywhere to `stopped`.
A pair that the table lacks changes nothing.
"""

import enum
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from supervisor.settings import RestartPolicy

State: TypeAlias = Literal["idle", "starting", "running", "backoff", "ejected", "stopped"]

MAX_COOL_DOWN = 24 * 3600.0


class RestartCause(enum.Enum):
    START = enum.auto()
    READY = enum.auto()
    # It ended, and is not to blame: a clean exit after a good reply, or at the probe of its era.
    LEFT = enum.auto()
    # It crashed, hung, or did not get through its start.
    FAILED = enum.auto()
    # It may not be launched, and trying again at once would change nothing.
    REFUSED = enum.auto()
    TIMER = enum.auto()
    EJECT = enum.auto()
    RESTORE = enum.auto()
    RESTART = enum.auto()
    # Nobody has needed it for a while.
    IDLE = enum.auto()
    STOP = enum.auto()


class Action(enum.Enum):
    LAUNCH = enum.auto()
    HALT = enum.auto()
    UNLOAD = enum.auto()


class RestartRecord(Struct, frozen=True):
    state: State = "idle"
    # When TIMER is due.
    wake_at: float = math.inf
    running_since: float = math.inf
    crashes: tuple[float, ...] = ()
    failed_starts: int = 0
    # Ejections since it last passed a trial. It is on trial while there are any.
    ejections: int = 0


class StepInput(Struct, frozen=True):
    policy: RestartPolicy
    now: float
    # A random number from 0 to 1.
    jitter: float = 0.5


Step: TypeAlias = tuple[RestartRecord, tuple[Action, ...]]


def _launch(record: RestartRecord, at: StepInput) -> Step:
    return replace(record, state="starting", wake_at=math.inf), (Action.LAUNCH,)


def _run(record: RestartRecord, at: StepInput) -> Step:
    return replace(record, state="running", running_since=at.now, failed_starts=0), ()


def _left(record: RestartRecord, at: StepInput) -> Step:
    return _launch(_after_a_run(record, at), at)


def _crashed(record: RestartRecord, at: StepInput) -> Step:
    record = _after_a_run(record, at)
    return _failed(replace(record, crashes=(*record.crashes, at.now)), at)


def _did_not_start(record: RestartRecord, at: StepInput) -> Step:
    return _failed(replace(record, failed_starts=record.failed_starts + 1), at)


def _after_a_run(record: RestartRecord, at: StepInput) -> RestartRecord:
    passed_trial = at.now - record.running_since >= at.policy.window
    return replace(record, ejections=0) if passed_trial else record


def _failed(record: RestartRecord, at: StepInput) -> Step:
    policy = at.policy
    record = replace(record, crashes=tuple(t for t in record.crashes if at.now - t < policy.window))
    if (
        record.ejections
        or len(record.crashes) >= policy.max_crashes
        or record.failed_starts >= policy.max_failed_starts
    ):
        return _eject(record, at)
    failures = len(record.crashes) + record.failed_starts
    if failures == 1:
        return _launch(record, at)
    delay = _doubled(policy.first_backoff, failures - 2, policy.max_backoff)
    delay = min(delay * (0.75 + at.jitter / 2), policy.max_backoff)
    return replace(record, state="backoff", wake_at=at.now + delay), ()


def _eject(record: RestartRecord, at: StepInput) -> Step:
    ceiling = max(MAX_COOL_DOWN, at.policy.cool_down)
    wake_at = at.now + _doubled(at.policy.cool_down, record.ejections, ceiling)
    return RestartRecord("ejected", wake_at, ejections=record.ejections + 1), (Action.UNLOAD,)


def _eject_for_good(record: RestartRecord, at: StepInput) -> Step:
    return RestartRecord("ejected", ejections=record.ejections), (Action.UNLOAD, Action.HALT)


def _restart(record: RestartRecord, at: StepInput) -> Step:
    return RestartRecord("starting"), (Action.HALT, Action.LAUNCH)


def _rest(record: RestartRecord, at: StepInput) -> Step:
    return replace(_after_a_run(record, at), state="idle"), (Action.HALT,)


def _stop(record: RestartRecord, at: StepInput) -> Step:
    return RestartRecord("stopped"), (Action.HALT,)


def _doubled(first: float, times: int, ceiling: float) -> float:
    return min(math.ldexp(first, min(times, 64)), ceiling)


_ALIVE: tuple[State, ...] = ("idle", "starting", "running", "backoff", "ejected")

TABLE: dict[tuple[State, RestartCause], Callable[[RestartRecord, StepInput], Step]] = {
    ("idle", RestartCause.START): _launch,
    ("starting", RestartCause.READY): _run,
    ("starting", RestartCause.LEFT): _launch,
    ("starting", RestartCause.FAILED): _did_not_start,
    ("starting", RestartCause.REFUSED): _eject,
    ("running", RestartCause.LEFT): _left,
    ("running", RestartCause.FAILED): _crashed,
    ("backoff", RestartCause.TIMER): _launch,
    ("backoff", RestartCause.RESTORE): _launch,
    ("ejected", RestartCause.TIMER): _launch,
    ("ejected", RestartCause.RESTORE): _launch,
    **{(state, RestartCause.EJECT): _eject_for_good for state in _ALIVE},
    ("running", RestartCause.IDLE): _rest,
    **{(state, RestartCause.RESTART): _restart for state in _ALIVE},
    **{(state, RestartCause.STOP): _stop for state in _ALIVE},
}


def step(record: RestartRecord, cause: RestartCause, at: StepInput) -> Step:
    transition = TABLE.get((record.state, cause))
    return transition(record, at) if transition else (record, ())
