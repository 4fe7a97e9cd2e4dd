"""Find out why a child's starts fail, and whether trying again is of any use.

The start after a failed one runs under watch, once for each series of failures. If it fails too,
the watch names the likely cause. If it succeeds, its process is replaced at once by one with no
watch, since a watch can't be taken off and slows every use of a file.
"""

from msgspec.structs import replace

from supervisor.kernel.model.start_failures import FailedStart
from supervisor.kernel.servers.instance import ExitReport
from supervisor.kernel.servers.refusals import LaunchRefusals, RefusalList
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.launch.watch.values import RefusedAccess


class StartDiagnosis:
    """What is known of one child's latest failed starts. `watches_all` is for `plugsup why`.

    launch        The refusals of its latest launch.
    refusals      What its failed start was refused. A watch's list stands while the failure does.
    is_watch_due  Its next start, or the one under way, is the one that looks for the cause.
    """

    def __init__(self, spec: ServerSpec, watches_all: bool) -> None:
        self.watches_all = watches_all
        self.launch: LaunchRefusals | None = None
        self.refusals: RefusalList | None = None
        self.is_watch_due = False
        self._spec = spec
        self._can_watch = not (spec.is_remote or spec.settings.is_unconfined or watches_all)
        self._last_failure: FailedStart | None = None
        self._has_asked_for_watch = False

    @property
    def refused(self) -> list[RefusedAccess]:
        return self.refusals.refused if self.refusals else []

    @property
    def cause(self) -> RefusedAccess | None:
        """The refusal that most likely made its latest start fail."""
        return next(iter(self.refused), None)

    @property
    def was_watched(self) -> bool:
        """Whether the present failures are of a kind that calls for a watch."""
        return self._has_asked_for_watch and self._last_failure is not None

    def reset(self) -> None:
        """Forget the past, since the child runs or the user has restarted it."""
        self.refusals = self._last_failure = None
        self.is_watch_due = self._has_asked_for_watch = False

    async def examine(self, report: ExitReport) -> None:
        """Look for the cause of a process's end during its start."""
        assert self.launch
        is_known = self.refusals and self.refusals.is_watched and not self.launch.watch
        if not (is_known and self._failure_of(report).is_like(self._last_failure)):
            self.refusals = await self.launch.all(report.details)
        self.launch.watch = None  # Its notes may be large.

    def note_exit(self, report: ExitReport) -> bool:
        """Count a start that ended so. Return whether a further try would be of no use."""
        self.is_watch_due = False
        # A watch would slow a start that was too slow already, and a limit is cause enough.
        is_unexplained = not (report.is_too_slow or report.exit.breach or report.is_our_bug)
        if is_unexplained and self._can_watch and not self._has_asked_for_watch:
            self.is_watch_due = self._has_asked_for_watch = True
        return self._is_hopeless(self._failure_of(report)) and not report.is_our_bug

    def note_no_launch(self, message: str) -> bool:
        """The same, for a start that got no process."""
        self.is_watch_due, self.refusals = False, None
        if self._spec.is_remote:
            return self._is_hopeless(FailedStart.of_connection(message))
        return self._is_hopeless(FailedStart.of_process(message, "", is_refused=False))

    def _is_hopeless(self, failure: FailedStart) -> bool:
        last, self._last_failure = self._last_failure, failure
        return bool(last and failure.is_like(last) and not (last.may_pass and failure.may_pass))

    def _failure_of(self, report: ExitReport) -> FailedStart:
        if self._spec.is_remote:
            return FailedStart.of_connection(report.summary)
        assert self.launch
        # Not a file: by counting its starts, a child would learn whether a hidden one exists.
        is_refused = any(each.kind == "host" and each.is_likely_cause for each in self.refused)
        failure = FailedStart.of_process(report.summary, report.words.error, is_refused)
        # A name that is not granted fails at its look-up, but under watch at the connection.
        connections = self.launch.connections(report.details)
        if host := next((each for each in connections if each.is_likely_cause), None):
            name, _, _ = host.target.partition(":")
            return replace(failure, error_line=name)
        return failure
