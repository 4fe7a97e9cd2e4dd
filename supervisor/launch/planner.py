"""Turn a declared server into a plan, checking it against the disk as it is now."""

import functools
import os
import stat
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from supervisor.egress import certificate_variables, upstream_variables
from supervisor.launch import folders
from supervisor.launch.containment import enclosing_folder, is_within, pin_exactly, pin_inside
from supervisor.launch.environment import INHERITED, ChildFolders, compose_environment, expand
from supervisor.launch.grants import GrantChecker, OpenedGrants
from supervisor.launch.linux import bubblewrap
from supervisor.launch.linux.spawn import PYTHON
from supervisor.launch.toolchain import Toolchains, ViewBuilder
from supervisor.launch.values import Job, LaunchSpec, PinnedPath, RefusedError, ResolvedServer
from supervisor.launch.view import RESOLVER_FILES, FileView, system_view
from supervisor.layout import KIT_FOLDER, HostPaths, is_bundled
from supervisor.settings import Grants, Tier

_TRIAL = "import os, sys\ntry: os.listdir(sys.argv[1])\nexcept OSError: pass\nelse: sys.exit(3)"


class Planner:
    """`roots` maps the name of every loaded plugin to its folder. Planning blocks on the disk."""

    def __init__(
        self, places: HostPaths, roots: dict[str, str], environ: Mapping[str, str]
    ) -> None:
        self.places = places
        self.roots = roots
        self._environ = environ
        self._data = [places.data_path(name, root) for name, root in roots.items()]
        self._writable = self.fence().writable_by_plugins() if places.write_grants else []
        controlled = [*roots.values(), *self._data, places.state, *self._writable]
        self.toolchains = Toolchains(environ, controlled)

    def elsewhere(self, places: HostPaths) -> "Planner":
        """Like this one, without looking again at what cannot have changed."""
        planner = Planner(places, self.roots, self._environ)
        planner._system = self._system
        if planner._writable == self._writable:
            planner.toolchains = self.toolchains
        return planner

    def fence(self) -> GrantChecker:
        return GrantChecker(self.places, self.roots)

    def plan(
        self,
        name: str,
        outfit: ResolvedServer,
        terms: Grants,
        tier: Tier,
        fds: ExitStack,
        lasting: ExitStack,
    ) -> LaunchSpec:
        """`fds` is for what is needed until the spawn, `lasting` for the life of the process."""
        folders.check_no_overlap(self.places, name, self.roots[name], self.roots)
        root = pin_exactly(self.roots[name], fds)
        reach = ViewBuilder(self.toolchains, self._system)
        server, bundled, path = outfit.server, None, []
        copy = [pin_exactly(outfit.copy, fds)] if outfit.copy else []
        own = copy[0] if copy else root
        if outfit.packages:
            program = server.command
            path.append(os.path.dirname(program))
            _follow_ours(reach, outfit.runtime)
            reach.follow(program, trusted=False)
            reach.view.add(outfit.packages)
        elif server.command.startswith("./"):
            bundled = pin_inside(own, server.command, f"command {server.command!r}", fds)
            if not stat.S_ISREG(os.fstat(bundled.fd).st_mode):
                raise RefusedError(f"command {server.command!r} is not a regular file")
            program = own.path + server.command[1:]
            reach.follow(bundled.path, trusted=False)
        elif server.command == "python3" and is_bundled(root.path):
            program = PYTHON  # The one that is sure to be there, and new enough.
        else:
            program = reach.follow_name(server.command)
        base = {key: self._environ[key] for key in INHERITED if key in self._environ}
        base |= self._prepare_network(terms, tier, reach.view)
        granted, readable = OpenedGrants(), []
        if tier != "none":
            if terms.read or terms.write:
                granted = self.fence().open(terms, tier, fds)
            own_data = self.places.data_path(name, root.path)
            readable = [*self._pin_view(reach.view, fds, own_data), root, *granted.readable]

        data = folders.claim_data(self.places, name, root.path, fds)
        home = folders.open_home(self.places, name, root.path, fds)
        kept = [data, home, *copy]
        writable, temp = [*kept, *granted.writable], bubblewrap.TEMP
        if tier != "namespace":
            temp = lasting.enter_context(folders.temp_folder(self.places))
            writable.append(pin_exactly(temp, fds))
        elif bubblewrap.takes_temp(granted.readable, granted.writable):
            temp = bubblewrap.OTHER_TEMP
        anchors = ChildFolders(own.path, data.path, home.path, temp)
        path += reach.path + (self.toolchains.path if tier == "none" else [])
        return LaunchSpec(
            program=program,
            argv=(program, *(expand(argument, anchors) for argument in server.args)),
            env=compose_environment(
                base, server.env, terms.env, anchors, list(dict.fromkeys(path))
            ),
            cwd=_pin_cwd(server.cwd or "./", own, data, anchors, fds),
            bundled=bundled,
            readable=_apart_from(writable, readable),
            writable=tuple(writable),
            links={**reach.view.links, **granted.links},
            hidden=granted.hidden,
            shares_network=terms.network == "host",
            temp=temp,
            temp_bytes=terms.temp,
            kept=tuple(pinned.path for pinned in kept),
        )

    def plan_job(
        self, job: Job, terms: Grants, tier: Tier, fds: ExitStack, lasting: ExitStack
    ) -> LaunchSpec:
        """Of `terms`, only the network and the quota count."""
        reach = ViewBuilder(self.toolchains, self._system)
        program, *_ = [_follow_ours(reach, each) for each in (job.argv[0], *job.runtimes)]
        for path in job.readable:
            reach.view.add(path)
        env = {key: self._environ[key] for key in INHERITED if key in self._environ}
        env |= self._prepare_network(terms, tier, reach.view)
        temp, folders_to_write = bubblewrap.TEMP, job.writable
        if tier != "namespace":
            temp = lasting.enter_context(folders.temp_folder(self.places))
            folders_to_write = (temp, *job.writable)
        writable = [pin_exactly(path, fds) for path in folders_to_write]
        readable = [] if tier == "none" else list(self._pin_view(reach.view, fds))
        env |= {"PATH": ":".join(reach.path), "HOME": job.writable[0], "TMPDIR": temp}
        return LaunchSpec(
            program=program,
            argv=(program, *job.argv[1:]),
            env={**env, "GIT_CONFIG_NOSYSTEM": "1", **job.env},
            cwd=writable[-1],
            bundled=None,
            readable=_apart_from(writable, readable),
            writable=tuple(writable),
            links=reach.view.links,
            shares_network=terms.network == "host",
            temp=temp,
            temp_bytes=terms.temp,
            kept=job.writable,
        )

    def plan_trial(self, canary: str, fds: ExitStack) -> LaunchSpec:
        """A program that exits with 0 only if it runs, and cannot list the folder `canary`."""
        view = self._system.copy()
        readable = self._pin_view(view, fds)
        cwd = next(pinned for pinned in readable if os.path.isdir(pinned.path))
        argv = (PYTHON, "-I", "-S", "-c", _TRIAL, canary)
        return LaunchSpec(PYTHON, argv, {}, cwd, None, readable, (), view.links)

    @functools.cached_property
    def _system(self) -> FileView:
        return system_view()

    def _prepare_network(self, terms: Grants, tier: Tier, view: FileView) -> dict[str, str]:
        """Show a child what its network needs, and return the variables for that."""
        direct = tier == "none" or terms.network == "host"
        if not (direct or terms.hosts):
            return {}
        variables = upstream_variables(self._environ) if direct else {}
        for path in RESOLVER_FILES if direct else ():
            view.add(path)
        for key, value in certificate_variables(self._environ).items():
            paths = [path for path in value.split(":") if path.startswith("/")]
            if not any(map(self.toolchains.is_reached_through_controlled, paths)):
                variables[key] = value
                for path in paths:
                    view.add(path)
        return variables

    def _pin_view(self, view: FileView, fds: ExitStack, *planned: str) -> tuple[PinnedPath, ...]:
        for ours in (PYTHON, KIT_FOLDER):
            view.add(ours)
        for prefix in {sys.base_prefix, sys.base_exec_prefix}:
            for libraries in {"lib", sys.platlibdir}:
                view.add(os.path.join(prefix, libraries))
        private = map(os.path.realpath, self.places.private)
        hidden = [self.toolchains.home, self.places.state, *private, *planned]
        hidden += filter(os.path.exists, self._data)
        for tree in view.trees:
            for folder in self._writable:
                if is_within(folder, tree) or is_within(tree, folder):
                    message = f"its command needs {tree}, and a plugin may write {folder}"
                    raise RefusedError(f"{message}. Revoke that", rule="grant-refused", final=True)
        trees = set(view.trees)
        for folder in hidden:
            if around := enclosing_folder(folder, trees):
                raise RefusedError(
                    f"{folder} must stay hidden, but lies in {around}, which the command needs. "
                    "Move one of them",
                    final=True,
                )
        return tuple(pin_exactly(tree, fds) for tree in view.trees)


def _follow_ours(reach: ViewBuilder, program: str) -> str:
    """A name or a path that we chose. One in a folder that plugins control still adds nothing."""
    if "/" not in program:
        return reach.follow_name(program)
    reach.follow(program, trusted=True)
    return program


def _apart_from(writable: list[PinnedPath], readable: list[PinnedPath]) -> tuple[PinnedPath, ...]:
    """Each path once, and none inside what the child can write: it could move that mount."""
    once = {pinned.path: pinned for pinned in readable}.values()
    theirs = {pinned.path for pinned in writable}
    return tuple(pinned for pinned in once if not enclosing_folder(pinned.path, theirs))


def _pin_cwd(
    cwd: str, root: PinnedPath, data: PinnedPath, anchors: ChildFolders, fds: ExitStack
) -> PinnedPath:
    anchor, _, rest = cwd.partition("/")
    folder = data if anchor == "${PLUGIN_DATA}" else root
    return pin_inside(folder, expand(rest, anchors), f"cwd {cwd!r}", fds, os.O_DIRECTORY)
