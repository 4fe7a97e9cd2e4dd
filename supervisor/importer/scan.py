"""Go through the sources, and keep track of which plugin each server comes to."""

from collections.abc import Collection, Iterable

from supervisor.bundle import StdioServer
from supervisor.importer import results
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.planner import ImportPlanner
from supervisor.importer.plugin_plan import PluginPlan
from supervisor.importer.plugsup_entry import entry_text, make_plugsup_entry, plugsup_arguments
from supervisor.importer.rewrite import rewrite_file
from supervisor.importer.server_tables import ServerTable, read_table
from supervisor.importer.values import BareServer, CannotImportError
from supervisor.importer.wrapper import WrapperBuilder
from supervisor.install.preview import JsonReport
from supervisor.packages.commands import UnpreparableError, read_command
from supervisor.store import Config
from supervisor.text import printable


class ImportScan:
    """`only` and `unconfined` hold servers' names as their clients have them."""

    def __init__(
        self,
        sources: Iterable[ConfigLocation],
        config: Config,
        here: str,
        only: Collection[str] = (),
        unconfined: Collection[str] = (),
    ) -> None:
        self.adopter = ImportPlanner(config)
        # Each with the plugin that each of its servers comes to.
        self.tables: list[tuple[ServerTable, dict[str, str]]] = []
        # By plugin.
        self.origins: dict[str, list[dict[str, str | None]]] = {}
        self.skipped: list[dict[str, str | None]] = []
        self.errors: list[str] = []
        self._wrapping, self._unconfined = WrapperBuilder(config), unconfined
        for source in sources:
            try:
                self._take(read_table(source, here), only)
            except CannotImportError as fault:
                self.errors += [str(fault)] * (str(fault) not in self.errors)
        seen = {name for table, _ in self.tables for name in table.entries}
        self.errors += [f"no server is named {name}" for name in {*only, *unconfined} - seen]
        if not (seen or self.errors):
            self.errors.append("no MCP server was found. Name a file, or run this in the project")

    def facts(self, adoption: PluginPlan) -> JsonReport:
        plugin = results.plan_report(adoption, self.adopter)
        plugin["from"] = self.origins[adoption.name]
        if any(origin["scope"] in ("project", "local") for origin in plugin["from"]):
            plugin["notes"].append("it was one project's, and will be offered in all")
        if adoption.wrapper.is_container:
            plugin["notes"].append("it runs with no sandbox")
        return plugin

    def hand_over(
        self, working: Collection[str], connect: bool, config: str | None, rewrites: bool
    ) -> list[JsonReport]:
        """For each table with servers that now run here: the entry, which is put there if asked."""
        files: list[JsonReport] = []
        changes: dict[str, list[tuple[ServerTable, list[str], JsonReport]]] = {}
        for table, plugins in self.tables:
            if done := [name for name, plugin in plugins.items() if plugin in working]:
                entry = make_plugsup_entry(table.source, connect, config)
                changes.setdefault(table.source.file, []).append((table, done, entry))
                shown = {"replaces": done, "entry": entry, "text": entry_text(table, entry)}
                files.append(_where(table.source) | shown)
        backups = {}
        for file, tables in changes.items() if rewrites else ():
            try:
                backups[file] = rewrite_file(tables)
            except CannotImportError as fault:
                self.errors.append(str(fault))
        return [each | {"backup": backups.get(each["file"])} for each in files]

    def _take(self, table: ServerTable, only: Collection[str]) -> None:
        where, plugins = _where(table.source), dict[str, str]()
        self.tables.append((table, plugins))
        for name, server in table.servers.items():
            if only and name not in only:
                continue
            origin = {**where, "name": printable(name, 80)}
            try:
                if plugsup_arguments(table.entries[name]) is not None:
                    raise CannotImportError("it is an entry for plugsup")
                plugins[name] = self._plan(server)
            except CannotImportError as unfit:
                self.skipped.append({**origin, "reason": printable(str(unfit), 500)})
            else:
                self.origins.setdefault(plugins[name], []).append(origin)
        for name, project in () if only else table.elsewhere:
            reason = f"it belongs to {project}. Import it from there"
            self.skipped.append({**where, "name": printable(name, 80), "reason": reason})

    def _plan(self, server: BareServer | str) -> str:
        if isinstance(server, str):
            raise CannotImportError(server)
        wrapper = self._wrapping.wrap(server)
        if wrapper.is_container and (server.foreign or server.name not in self._unconfined):
            remedy = "To run it all the same, add --unconfined with its name"
            remedy = "A project's file never gets to run it" if server.foreign else remedy
            raise CannotImportError(f"{wrapper.package} cannot be confined. {remedy}")
        try:
            entry = wrapper.entry
            read_command(StdioServer("", entry.get("command", ""), tuple(entry.get("args", ()))))
        except UnpreparableError as fault:
            raise CannotImportError(f"it cannot be prepared: {fault}") from None
        return self.adopter.plan(wrapper).name


def _where(source: ConfigLocation) -> JsonReport:
    return {"client": source.client or None, "scope": source.scope, "file": source.file}
