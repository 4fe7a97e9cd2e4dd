"""Each client's forms, rules and time limits are carried over, or else the server stays."""

from pathlib import Path

import pytest

from supervisor.importer.handover import edits_for_setup
from supervisor.importer.locations import user_files
from supervisor.settings import ToolRules
from supervisor.store.grants import Grant
from tests.importer.samples import USER_FILES, command, only_result, reasons
from tests.support.workbench import write

URL = "https://api.example.com/mcp"
DB = {"url": URL}


def saves(user, client, document):
    return user.saves(Path(user_files(client)[0][0]), document)


def moved(user, *clients, **options):
    """The rules of the one server if it may leave its client, or else the reason."""
    result = only_result(user.scan(*clients, moves=True, **options))
    return result if isinstance(result, str) else result.tools


def test_windsurf_zed_and_opencode_have_forms_of_their_own(user, monkeypatch):
    monkeypatch.setenv("ZONE", "eu")
    saves(user, "windsurf", {"mcpServers": {"a": {"serverUrl": URL, "disabledTools": ["drop"]}}})
    zed = {
        "b": {"source": "custom", "command": "npx", "args": ["b", "${ZONE}"]},
        "c": {"command": {"path": "npx", "args": ["c"], "env": {"A": "b"}}},
        "extension": {"settings": {}},
    }
    saves(user, "zed", {"context_servers": zed})
    opencode = {
        "d": {"type": "local", "command": ["npx", "d"], "environment": {"Z": "{env:ZONE}"}},
        "e": {"type": "remote", "url": f"{URL}/e", "headers": {"A": "Bearer {env:A_TOKEN}"}},
        "file": {"type": "local", "command": ["npx", "f", "{file:~/key}"]},
        "off": {"type": "remote", "url": f"{URL}/off", "enabled": False},
    }
    saves(user, "opencode", {"mcp": opencode})
    scan = user.scan()
    a, b, c, d, e = scan.planner.plans
    assert (a.wrapper.runs, a.wrapper.tools.deny) == (URL, ("drop",))
    assert (b.wrapper.entry["args"], b.wrapper.notes) == (["b", "${ZONE}"], ())
    assert (c.wrapper.runs, c.wrapper.entry["env"]) == ("npx c", {"A": "b"})
    assert (d.wrapper.runs, d.wrapper.entry["env"]) == ("npx d", {"Z": "eu"})
    assert Grant("headers", "server", "A: Bearer {{cred:A_TOKEN}}") in e.proposed
    assert list(reasons(scan)) == ["extension", "file", "off"]


CLAUDE, CURSOR, POLICY = (
    ".claude/settings.json",
    ".cursor/cli-config.json",
    ".gemini/policies/a.toml",
)
VSCODE, ELIGIBLE = ".config/Code/User/settings.json", "chat.tools.eligibleForAutoApproval"
DEVIN = ".config/devin/config.json"
DROP = ToolRules(deny=("drop",))


def policy(*rules):
    return "\n".join(f"[[rule]]\n{rule}".replace("; ", "\n") for rule in rules)


def zed_rule(action):
    return {"agent": {"tool_permissions": {"tools": {"mcp:db:drop": {"default": action}}}}}


@pytest.mark.parametrize(
    ("client", "file", "rules", "expected"),
    [
        ("claude-code", CLAUDE, {"permissions": {"ask": ["mcp__*"]}}, ToolRules()),
        ("claude-code", CLAUDE, {"permissions": {"deny": ["mcp__db__run(a:b)"]}}, "some arguments"),
        ("claude-code", CLAUDE, {"deniedMcpServers": [{"serverName": "db"}]}, "disabled"),
        (
            "claude-code",
            CLAUDE,
            {"deniedMcpServers": [{"serverUrl": "https://*.com/*"}]},
            "disabled",
        ),
        ("claude-code", CLAUDE, {"deniedMcpServers": [{"serverCommand": ["db"]}]}, ToolRules()),
        ("claude-code", CLAUDE, {"allowedMcpServers": []}, "disabled"),
        ("claude-code", CLAUDE, {"allowedMcpServers": [{"serverName": "db"}]}, "not among"),
        ("claude-code", CLAUDE, {"hooks": {"PreToolUse": [{"matcher": "mcp__db__.*"}]}}, "hook"),
        ("cursor", CURSOR, {"permissions": {"deny": ["Mcp(db:drop)", "Shell(rm)"]}}, DROP),
        ("gemini", None, {"tools": {"exclude": ["mcp_db_drop", "mcp_db2_a", "glob"]}}, DROP),
        ("cursor", ".cursor/projects/shop/mcp-disabled.json", ["db"], "only in shop"),
        ("vscode", VSCODE, {ELIGIBLE: {"db/drop": False, "db/a": True}}, ToolRules(ask=("drop",))),
        ("vscode", VSCODE, {ELIGIBLE: {"runInTerminal": False}}, ToolRules()),
        ("windsurf", DEVIN, {"permissions": {"deny": ["mcp__db__drop"]}}, DROP),
        ("gemini", None, {"tools": {"exclude": ["drop"]}}, DROP),
        ("gemini", None, {"tools": {"confirmationRequired": ["mcp_db_drop"]}}, "can't ask"),
        ("gemini", None, {"mcp": {"allowed": ["db"]}}, "not among"),
        ("gemini", None, {"mcp": {"allowed": ["db", "plugsup"]}}, ToolRules()),
        ("gemini", POLICY, policy('mcpName = "db"; toolName = ["drop"]; decision = "deny"'), DROP),
        ("gemini", POLICY, policy('toolName = "mcp_db_*"; decision = "deny"'), "disabled"),
        ("gemini", POLICY, policy('mcpName = "*"; decision = "ask_user"'), ToolRules()),
        ("gemini", POLICY, policy('mcpName = "db"; argsPattern = "x"; decision = "deny"'), "args"),
        ("opencode", None, {"tools": {"db_drop": False, "bash": False}}, DROP),
        ("opencode", None, {"permission": {"*": "allow", "db_drop": {"*": "deny"}}}, DROP),
        ("opencode", None, {"permission": {"*_drop": "deny"}}, ToolRules(deny=("*_drop", "drop"))),
        ("opencode", None, {"permission": {"db_d*": "deny", "db_do": "allow"}}, "an exception"),
        ("opencode", None, {"permission": {"db_*": "ask"}}, "can't ask"),
        ("opencode", None, {"agent": {"plan": {"tools": {"db*": False}}}}, "the agent plan"),
        ("zed", None, zed_rule("deny"), DROP),
        ("zed", None, zed_rule("confirm"), "can't ask"),
        ("zed", None, {"agent": {"profiles": {"p": {"context_servers": {"db": {}}}}}}, "profile p"),
    ],
)
def test_a_rule_is_carried_over_or_its_server_stays(user, client, file, rules, expected):
    keys = {"opencode": "mcp", "zed": "context_servers", "vscode": "servers"}
    table = {keys.get(client, "mcpServers"): {"db": DB}}
    saves(user, client, table if file else table | rules)
    if isinstance(rules, str):
        write(user.home / file, rules)
    elif file:
        user.saves(user.home / file, rules)
    result = moved(user, client)
    assert expected in result if isinstance(expected, str) else result == expected


@pytest.mark.parametrize(
    ("rule", "fair", "too_many"), [("mcp__s{}__drop", 20, 600), ("mcp__{}" + "*a" * 60, 1, 9)]
)
def test_the_work_of_matching_a_projects_rules_is_bounded(user, rule, fair, too_many):
    def errors(count):
        rules = [rule.format(number) for number in range(count)]
        user.saves(user.project / CLAUDE, {"permissions": {"deny": rules}})
        return user.scan(".mcp.json", only=["s0000000000"]).errors

    user.cloned(**{f"s{number:010}": DB for number in range(200)})
    assert not errors(fair)
    assert "too many or too long" in errors(too_many)[0]


def test_what_cannot_be_carried_exactly_is_stricter_when_it_is_forced_or_only_imported(user):
    entry = f'[mcp_servers.db]\nurl = "{URL}"\ndefault_tools_approval_mode = "writes"'
    write(user.home / USER_FILES["codex"], entry)
    assert 'no approval mode "writes"' in moved(user)
    assert moved(user, forced=["db"]) == ToolRules(ask=("*",))
    wrapper = only_result(user.scan())
    assert (wrapper.tools.ask, "not carried over exactly" in wrapper.notes[0]) == (("*",), True)


def test_a_server_that_one_project_restricts_or_hides_stays(user):
    def with_project(**settings):
        saves(
            user, "claude-code", {"mcpServers": {"db": DB}, "projects": {str(user.docs): settings}}
        )

    with_project()
    assert moved(user) == ToolRules()
    with_project(disabledMcpServers=["db"])
    assert f"only in {user.docs}" in moved(user)
    with_project()
    user.saves(user.docs / CLAUDE, {"permissions": {"deny": ["mcp__db__drop"]}})
    assert f"only in {user.docs}" in moved(user)

    user.has(notes={"url": f"{URL}/real"})
    user.saves(user.project / ".cursor/mcp.json", {"mcpServers": {"notes": {"url": f"{URL}/test"}}})
    hidden, _ = user.scan("cursor", moves=True, spares_projects=True).skipped
    assert "two servers of this name" in hidden["reason"]


def test_no_client_gets_through_plugsup_what_its_own_rules_keep_from_it(user):
    user.has(db=DB)
    user.has("gemini", db=DB | {"disabled": True})
    assert moved(user, "cursor") == ToolRules()
    user.has("gemini", db=DB | {"disabled": True}, plugsup=command("plugsup connect --start"))
    assert "gemini would get it too, and there it is disabled" in moved(user, "cursor")
    saves(
        user, "gemini", {"mcpServers": {"db": DB}, "tools": {"confirmationRequired": ["mcp_db_a"]}}
    )
    assert "gemini would get it too" in moved(user, "cursor")


def test_the_client_waits_for_plugsup_as_long_as_for_its_slowest_server(user):
    def at(name, **keys):
        return {"url": f"{URL}/{name}", **keys}

    limits = "tool_timeout_sec = 7200\nstartup_timeout_sec = 200"
    write(user.home / USER_FILES["codex"], f'[mcp_servers.a]\nurl = "{URL}"\n{limits}')
    user.has("gemini", b=at("b", timeout=900_000), c=at("c"))
    saves(user, "zed", {"context_servers": {"b": at("b", timeout=1200)}})
    slow = {"mcp_timeout": 500_000}
    saves(user, "opencode", {"mcp": {"d": at("d", timeout=5000)}, "experimental": slow})
    user.has("claude-code", e=at("e", timeout=90_000))
    scan = user.scan(moves=True)
    given = {plan.name: [grant.entry for grant in plan.given] for plan in scan.planner.plans}
    assert given == {"a": ["7200", "200"], "b": ["1200"], "c": ["600"], "d": [], "e": ["90"]}
    written = {
        edit.table.location.client: [value for key, value in edit.entry.items() if "timeout" in key]
        for edit in edits_for_setup(scan, given)
    }
    assert written == {
        "claude-code": [],
        "codex": [200, 7200],
        "gemini": [900_000],
        "zed": [1200],
        "opencode": [500_000],
    }
