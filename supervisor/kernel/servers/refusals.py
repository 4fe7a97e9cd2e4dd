"""What the sandbox refused one launch of a server: connections, and with a watch, files too."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from supervisor.bugs import log_bug
from supervisor.bundle import StdioServer
from supervisor.kernel.secrets.masking import Mask
from supervisor.kernel.servers.advice import is_default_port
from supervisor.kernel.servers.context import KernelContext
from supervisor.kernel.servers.spec import ServerSpec
from supervisor.launch import LaunchAudit
from supervisor.launch.values import Features, LaunchSpec
from supervisor.launch.watch.loopback import demote_if_closed
from supervisor.launch.watch.values import RefusedAccess, most_likely_first
from supervisor.text import printable

if TYPE_CHECKING:
    from supervisor.launch.watch.recorder import Watch

EXPLAIN_SECONDS = 10.0


class RefusalList(Struct, frozen=True):
    """What a launch was `refused`, with the most likely cause of a failure first.

    is_watched   Whether that covers files and sockets, as well as hosts.
    watch_error  Why it does not, if it was meant to.
    """

    refused: list[RefusedAccess] = []
    is_watched: bool = False
    watch_error: str | None = None


class LaunchRefusals:
    """The refusals from just before a launch until now.

    audit        The child's own, so that no other workspace or session hears of its connections.
    threads      Its server's own, since a path on a hung mount holds a thread for good.
    watch        Set once a launch under watch has been planned.
    watch_error  Why the launch went without the watch that was asked for.
    """

    def __init__(
        self,
        spec: ServerSpec,
        context: KernelContext,
        audit: LaunchAudit,
        threads: trio.CapacityLimiter,
        workspace: str | None,
    ) -> None:
        self.watch: Watch | None = None
        self.watch_error: str | None = None
        self._spec, self._context, self.workspace = spec, context, workspace
        self.audit, self._mark, self._threads = audit, audit.mark(), threads

    def make_watch(self, spec: LaunchSpec, features: Features) -> "Watch":
        """For `Launcher.launch`. Only a watched launch pays for the import."""
        from supervisor.launch.watch.recorder import Watch

        self.watch = Watch(spec, features)
        return self.watch

    def connections(self, error: str) -> list[RefusedAccess]:
        """The refused connections, with the most likely cause of `error` first."""
        return refused_connections(self.audit, self._mark, error)

    async def all(self, error: str, call: Sequence[str] = ()) -> RefusalList:
        """All that is known, ranked as causes of `error`. `call` are the strings in a call."""
        files, mask, watch_error = [], self._context.secrets.mask, self.watch_error
        try:
            if self.watch:
                with trio.fail_after(EXPLAIN_SECONDS):
                    explain = partial(self._explain, self.watch, error, call, mask)
                    files = await trio.to_thread.run_sync(
                        explain, abandon_on_cancel=True, limiter=self._threads
                    )
        except trio.TooSlowError:
            watch_error = "looking up the paths that it named took too long. A mount may be hung"
        except OSError as failure:
            watch_error = printable(mask.text(str(failure)))
        except Exception as bug:  # Whatever a child has asked for, it must not end the others.
            log_bug(f"explaining the refusals of {self._spec.id}", bug, mask.text)
            watch_error = "plugsup had an internal error"
        connections = self.connections(error)
        if self._context.options.watched:
            connections = [
                demote_if_closed(each) if is_default_port(self._spec, each, call) else each
                for each in connections
            ]
        refused = most_likely_first([*files, *reversed(connections)])
        return RefusalList(refused, bool(self.watch and not watch_error), watch_error)

    def _explain(
        self, watch: "Watch", error: str, call: Sequence[str], mask: Mask
    ) -> list[RefusedAccess]:
        from supervisor.launch.watch.causes import WatchedLaunch, explain

        server, config = self._spec.server, self._spec.config
        assert isinstance(server, StdioServer)
        planner = self._context.launcher.planner
        launch = WatchedLaunch(
            watch=watch,
            planner=planner.with_paths(planner.paths.for_workspace(self.workspace)),
            grants=self._spec.settings,
            root=config.plugin.root,
            has_own_path="PATH" in {*self._spec.settings.env, *server.env},
            cli_name=config.cli_name,
            mask=mask.text,
        )
        return explain(launch, error, call)


def refused_connections(audit: LaunchAudit, mark: int, error: str) -> list[RefusedAccess]:
    """The connections refused since `mark`, with the most likely cause of `error` first."""
    refused = audit.refused_since(mark)
    # A look-up says nothing new if the connection that it was for is here too.
    dialled = {each.host for each in refused if each.port is not None}
    refused = [each for each in refused if each.port is not None or each.host not in dialled]
    return most_likely_first(RefusedAccess.of_connection(each, error) for each in refused)
