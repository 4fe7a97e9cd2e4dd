"""Go through the sources, and plan a plugin for each server that can become one. Writes nothing."""

from collections.abc import Collection, Iterable

from supervisor.bundle import StdioServer
from supervisor.clients.adopting import Adopter
from supervisor.clients.reading import Table, read_table
from supervisor.clients.rewriting import own_arguments
from supervisor.clients.sources import Source
from supervisor.clients.values import Server, UnfitError
from supervisor.clients.wrapping import Wrapping
from supervisor.prepare.commands import UnpreparableError, read_command
from supervisor.store import Config
from supervisor.text import printable


class Survey:
    """`only` and `unconfined` hold servers' names as their clients have them."""

    def __init__(
        self,
        sources: Iterable[Source],
        config: Config,
        here: str,
        only: Collection[str] = (),
        unconfined: Collection[str] = (),
    ) -> None:
        self.adopter = Adopter(config)
        # Each with the plugin that each of its servers comes to.
        self.tables: list[tuple[Table, dict[str, str]]] = []
        # By plugin.
        self.origins: dict[str, list[dict[str, str | None]]] = {}
        self.skipped: list[dict[str, str | None]] = []
        self.errors: list[str] = []
        self._wrapping, self._unconfined = Wrapping(config), unconfined
        for source in sources:
            try:
                self._take(read_table(source, here), only)
            except UnfitError as fault:
                self.errors += [str(fault)] * (str(fault) not in self.errors)
        seen = {name for table, _ in self.tables for name in table.entries}
        self.errors += [f"no server is named {name}" for name in {*only, *unconfined} - seen]
        if not (seen or self.errors):
            self.errors.append("no MCP server was found. Name a file, or run this in the project")

    def _take(self, table: Table, only: Collection[str]) -> None:
        source, plugins = table.source, dict[str, str]()
        self.tables.append((table, plugins))
        where = {"client": source.client or None, "scope": source.scope, "file": source.file}
        for name, server in table.servers.items():
            if only and name not in only:
                continue
            origin = {**where, "name": printable(name, 80)}
            try:
                if own_arguments(table.entries[name]) is not None:
                    raise UnfitError("it is an entry for plugsup")
                plugins[name] = self._plan(server)
            except UnfitError as unfit:
                self.skipped.append({**origin, "reason": printable(str(unfit), 500)})
            else:
                self.origins.setdefault(plugins[name], []).append(origin)
        for name, project in () if only else table.elsewhere:
            reason = f"it belongs to {project}. Import it from there"
            self.skipped.append({**where, "name": printable(name, 80), "reason": reason})

    def _plan(self, server: Server | str) -> str:
        if isinstance(server, str):
            raise UnfitError(server)
        wrapper = self._wrapping.wrap(server)
        if wrapper.is_container and (server.foreign or server.name not in self._unconfined):
            remedy = "To run it all the same, add --unconfined with its name"
            remedy = "A project's file never gets to run it" if server.foreign else remedy
            raise UnfitError(f"{wrapper.package} cannot be confined. {remedy}")
        try:
            entry = wrapper.entry
            read_command(StdioServer("", entry.get("command", ""), tuple(entry.get("args", ()))))
        except UnpreparableError as fault:
            raise UnfitError(f"it cannot be prepared: {fault}") from None
        return self.adopter.plan(wrapper).name
