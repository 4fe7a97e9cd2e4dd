"""Turn a declared server into a plan, checking it against the disk as it is now."""

import functools
import os
import stat
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from supervisor.bundle import StdioServer
from supervisor.launch import bubblewrap, folders
from supervisor.launch.containment import is_within, pin_exactly, pin_inside
from supervisor.launch.environment import Anchors, compose, expand
from supervisor.launch.folders import Places
from supervisor.launch.spawn import PYTHON, SHIM
from supervisor.launch.toolchain import Reach, Toolchains
from supervisor.launch.values import Pinned, Plan, RefusedError, Tier
from supervisor.launch.view import View, system_view

_TRIAL = "import os, sys\ntry: os.listdir(sys.argv[1])\nexcept OSError: pass\nelse: sys.exit(3)"


class Planner:
    """`roots` maps the name of every loaded plugin to its folder. Planning blocks on the disk."""

    def __init__(self, places: Places, roots: dict[str, str], environ: Mapping[str, str]) -> None:
        self.places = places
        self._roots = roots
        self._environ = environ
        self._data = [places.data_path(name, root) for name, root in roots.items()]
        self.toolchains = Toolchains(environ, [*roots.values(), *self._data, places.state])

    def plan(
        self, name: str, server: StdioServer, tier: Tier, fds: ExitStack, lasting: ExitStack
    ) -> Plan:
        """`fds` is for what is needed until the spawn, `lasting` for the life of the process."""
        folders.check_apart(self.places, name, self._roots[name], self._roots)
        root = pin_exactly(self._roots[name], fds)
        reach = Reach(self.toolchains, self._system)
        bundled = None
        if server.command.startswith("./"):
            bundled = pin_inside(root, server.command, f"command {server.command!r}", fds)
            if not stat.S_ISREG(os.fstat(bundled.fd).st_mode):
                raise RefusedError(f"command {server.command!r} is not a regular file")
            program = root.path + server.command[1:]
            reach.follow(bundled.path, trusted=False)
        else:
            program = reach.follow_name(server.command)
        own_data = self.places.data_path(name, root.path)
        readable = () if tier == "none" else (*self._pin_view(reach.view, fds, own_data), root)

        data = folders.claim_data(self.places, name, root.path, fds)
        home = folders.open_home(self.places, name, root.path, fds)
        writable, temp = [data, home], bubblewrap.TEMP
        if tier != "namespace":
            temp = lasting.enter_context(folders.temp_folder(self.places))
            writable.append(pin_exactly(temp, fds))
        anchors = Anchors(root.path, data.path, home.path, temp)
        path = reach.path + (self.toolchains.path if tier == "none" else [])
        return Plan(
            program=program,
            argv=(program, *(expand(argument, anchors) for argument in server.args)),
            env=compose(self._environ, server.env, anchors, list(dict.fromkeys(path))),
            cwd=_pin_cwd(server.cwd or "./", root, data, anchors, fds),
            bundled=bundled,
            readable=readable,
            writable=tuple(writable),
            links=reach.view.links,
        )

    def plan_trial(self, canary: str, fds: ExitStack) -> Plan:
        """A program that exits with 0 only if it runs, and cannot list the folder `canary`."""
        view = self._system.copy()
        readable = self._pin_view(view, fds)
        cwd = next(pinned for pinned in readable if os.path.isdir(pinned.path))
        argv = (PYTHON, "-I", "-S", "-c", _TRIAL, canary)
        return Plan(PYTHON, argv, {}, cwd, None, readable, (), view.links)

    @functools.cached_property
    def _system(self) -> View:
        return system_view()

    def _pin_view(self, view: View, fds: ExitStack, *planned: str) -> tuple[Pinned, ...]:
        for needed_by_shim in (SHIM, PYTHON):
            view.add(needed_by_shim)
        for prefix in {sys.base_prefix, sys.base_exec_prefix}:
            for libraries in {"lib", sys.platlibdir}:
                view.add(os.path.join(prefix, libraries))
        hidden = [self.toolchains.home, self.places.state, *self.places.private, *planned]
        hidden += filter(os.path.exists, self._data)
        for tree in view.trees:
            for folder in hidden:
                if is_within(folder, tree):
                    raise RefusedError(
                        f"{folder} must stay hidden, but lies in {tree}, which the command needs. "
                        "Move one of them",
                        final=True,
                    )
        return tuple(pin_exactly(tree, fds) for tree in view.trees)


def _pin_cwd(cwd: str, root: Pinned, data: Pinned, anchors: Anchors, fds: ExitStack) -> Pinned:
    anchor, _, rest = cwd.partition("/")
    folder = data if anchor == "${PLUGIN_DATA}" else root
    return pin_inside(folder, expand(rest, anchors), f"cwd {cwd!r}", fds, os.O_DIRECTORY)
