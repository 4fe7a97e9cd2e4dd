"""Go through the clients' files, and keep track of which plugin each server becomes."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from supervisor.bundle import StdioServer
from supervisor.importer import results, rewrite
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.planner import ImportPlanner, PluginPlan
from supervisor.importer.server_tables import ServerTable, read_table
from supervisor.importer.values import BareServer, CannotImportError
from supervisor.importer.wrapper import WrapperBuilder
from supervisor.install.reports import JsonReport
from supervisor.packages.commands import UnpreparableError, read_command
from supervisor.store import Config
from supervisor.text import printable


class ImportScan:
    """The plan of one `plugsup import`. Making it changes nothing.

    `only` and `unconfined` hold servers' names as their clients have them. The results are:

        planner.plans  the plugins
        tables         each table that was read, with the plugin's name for each of its servers
        origins        by plugin, the entries that it stands for
        skipped        the entries that cannot be imported, each with the reason
        errors         what went wrong with a whole file, or with the names given
    """

    def __init__(
        self,
        locations: Iterable[ConfigLocation],
        config: Config,
        here: str,
        only: Collection[str] = (),
        unconfined: Collection[str] = (),
    ) -> None:
        self.planner = ImportPlanner(config)
        self.tables: list[tuple[ServerTable, dict[str, str]]] = []
        self.origins: dict[str, list[dict[str, str | None]]] = {}
        self.skipped: list[dict[str, str | None]] = []
        self.errors: list[str] = []
        self._builder, self._unconfined = (
            WrapperBuilder(config, self.planner.profiles.library),
            unconfined,
        )
        for location in locations:
            try:
                self._plan_table(read_table(location, here), only)
            except CannotImportError as error:
                if str(error) not in self.errors:
                    self.errors.append(str(error))
        seen = {name for table, _ in self.tables for name in table.entries}
        self.errors += [f"no server is named {name}" for name in {*only, *unconfined} - seen]
        if not (seen or self.errors):
            self.errors.append("no MCP server was found. Name a file, or run this in the project")

    def report(self, plan: PluginPlan) -> JsonReport:
        plugin = results.plan_report(plan, self.planner)
        plugin["from"] = self.origins[plan.name]
        if any(origin["scope"] in ("project", "local") for origin in plugin["from"]):
            plugin["notes"].append("it belonged to one project, and will be offered in all")
        if plan.wrapper.is_container:
            plugin["notes"].append("it runs with no sandbox")
        return plugin

    def replace_entries(
        self, working: Collection[str], connect: bool, config: str | None, *, write: bool
    ) -> list[JsonReport]:
        """Report plugsup's entry for each table that has servers of the `working` plugins.

        With `write`, also put that entry in the place of those servers.
        """
        reports: list[JsonReport] = []
        edits: dict[str, list[rewrite.TableEdit]] = defaultdict(list)
        for table, plugins in self.tables:
            if names := [name for name, plugin in plugins.items() if plugin in working]:
                entry = rewrite.make_plugsup_entry(table.location, connect, config)
                text = rewrite.entry_text(table, entry)
                shown = {"replaces": names, "entry": entry, "text": text}
                reports.append(_location_report(table.location) | shown)
                if write:
                    edits[table.location.file].append(rewrite.TableEdit(table, names, entry))
        backups = {}
        for file, file_edits in edits.items():
            try:
                backups[file] = rewrite.rewrite_file(file_edits)
            except CannotImportError as error:
                self.errors.append(str(error))
        return [report | {"backup": backups.get(report["file"])} for report in reports]

    def _plan_table(self, table: ServerTable, only: Collection[str]) -> None:
        where, plugins = _location_report(table.location), dict[str, str]()
        self.tables.append((table, plugins))
        for name, server in table.servers.items():
            if only and name not in only:
                continue
            origin = {**where, "name": printable(name, 80)}
            try:
                if rewrite.plugsup_arguments(table.entries[name]) is not None:
                    raise CannotImportError("it is an entry for plugsup")
                plugins[name] = self._plan_server(server)
            except CannotImportError as error:
                self.skipped.append({**origin, "reason": printable(str(error), 500)})
            else:
                self.origins.setdefault(plugins[name], []).append(origin)
        if only:
            return
        for name, project in table.elsewhere:
            reason = f"it belongs to {project}. Import it from there"
            self.skipped.append({**where, "name": printable(name, 80), "reason": reason})

    def _plan_server(self, server: BareServer | str) -> str:
        """Plan a server's plugin and return its name. A string is the reason why there is none."""
        if isinstance(server, str):
            raise CannotImportError(server)
        wrapper = self._builder.wrap(server)
        unconfinable = f"{wrapper.package} cannot be confined"
        if wrapper.is_container and server.is_untrusted:
            raise CannotImportError(f"{unconfinable}. A project's file never gets to run it")
        if wrapper.is_container and server.name not in self._unconfined:
            raise CannotImportError(f"{unconfinable}. To run it anyway, add --unconfined NAME")
        try:
            entry = wrapper.entry
            read_command(StdioServer("", entry.get("command", ""), tuple(entry.get("args", ()))))
        except UnpreparableError as error:
            raise CannotImportError(f"it cannot be prepared: {error}") from None
        return self.planner.plan(wrapper).name


def _location_report(location: ConfigLocation) -> JsonReport:
    return {"client": location.client or None, "scope": location.scope, "file": location.file}
