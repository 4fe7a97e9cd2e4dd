"""A made-up user's clients, in the bench's home folder."""

import json

import pytest

from supervisor.importer.handover import apply_edits, edits_for_import
from supervisor.importer.locations import find_locations
from supervisor.importer.scan import ImportScan
from supervisor.store import load_config
from tests.support.workbench import write

TOKEN = "ghp_" + "a1B2" * 9
CLIENT_HOME_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
USER_FILES = {
    "claude-code": ".claude.json",
    "claude-desktop": ".config/Claude/claude_desktop_config.json",
    "cursor": ".cursor/mcp.json",
    "vscode": ".config/Code/User/mcp.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
}


class SampleUser:
    """A user with a home and a project, who saves clients' files and imports them."""

    def __init__(self, bench, monkeypatch):
        self.bench, self.home = bench, bench.folder / "Zoë's home"
        self.project, self.docs = self.home / "my projéct", self.home / "mes dôcs"
        for folder in (self.project, self.docs):
            folder.mkdir(parents=True)
        # Stand-ins, which are found and never run.
        for name in ("docker", "uvx", "npx", "node", "uv"):
            write(self.home / "tools" / name, "", 0o755)
        bench.env |= {"HOME": str(self.home), "PATH": f"{bench.env['PATH']}:{self.home}/tools"}
        for name in ("HOME", "PATH"):
            monkeypatch.setenv(name, bench.env[name])
        for name in CLIENT_HOME_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(self.project)

    def has(self, client="cursor", **servers):
        key = "servers" if client == "vscode" else "mcpServers"
        return self.saves(self.home / USER_FILES[client], {key: servers})

    def cloned(self, **servers):
        return self.saves(self.project / ".mcp.json", {"mcpServers": servers})

    def saves(self, path, document):
        return write(path, json.dumps(document, indent=2, default=str) + "\n")

    def scan(self, *wanted, **options):
        here = str(self.project)
        return ImportScan(
            find_locations(list(map(str, wanted)), here), load_config(None), here, **options
        )

    def wrapped(self, **entry):
        """The wrapper of one entry in the user's own file, or why there is none."""
        return only_result(self.scan(self.has(s=entry)))

    def imports(self, *arguments, status=0):
        return self._report(self.bench.manage("import", "--json", *arguments), status)

    def rewrites(self, *wanted):
        """Take every server out of its file, as if it had worked. Return the reports and errors."""
        scan = self.scan(*wanted)
        edits = edits_for_import(scan, scan.origins, ["serve"])
        return apply_edits(edits, scan.errors, write=True), scan.errors

    def sets_up(self, *arguments, status=0):
        return self._report(self.bench.run("setup", "--json", "--yes", *arguments), status)

    def undoes(self, *arguments, status=0):
        return self._report(self.bench.manage("setup", "--undo", "--json", *arguments), status)

    def _report(self, done, status):
        assert done.returncode == status, done.stderr
        assert TOKEN not in done.stdout + done.stderr
        return json.loads(done.stdout)


def only_result(scan):
    """The wrapper of a scan's one server, or the reason why it was skipped."""
    assert not scan.errors
    [result] = [each.wrapper for each in scan.planner.plans] or scan.skipped
    return result["reason"] if isinstance(result, dict) else result


def command(line, **more):
    first, *rest = line.split() if isinstance(line, str) else line
    return {"command": first, "args": rest, **more}


def reasons(scan):
    return {each["name"]: each["reason"] for each in scan.skipped}


def pairs(grants):
    return [(grant.key, grant.entry) for grant in grants]


@pytest.fixture
def user(bench, monkeypatch):
    return SampleUser(bench, monkeypatch)
