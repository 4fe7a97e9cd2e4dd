"""Lists come from the cache, children start on first use, and missing tools are told of."""

import json

from supervisor.cli.trial import try_plugins
from tests.daemon.conftest import Daemon
from tests.support.workbench import eventually, write

ADD = {"name": "add", "description": "Adds.", "inputSchema": {"type": "object"}}
GATED = "while starts > 1 and not os.path.exists(DATA + '/go'): time.sleep(0.01)"
FOLLOWS_WORKSPACE = {"read": ["${WORKSPACE}"], "env": {"PROJECT": "${WORKSPACE}"}}


def install(bench, *roots):
    for root in roots:
        assert bench.manage("install", root, "--yes").returncode == 0


def launches(bench):
    return [record["plugin"] for record in bench.audit("launch")]


def test_after_the_trial_serve_starts_nothing_until_a_call(bench):
    install(bench, bench.plugin(), bench.plugin("q"))
    try_plugins(["p", "q"], None, as_json=False)
    assert bench.manage("set", "p", "call_timeout=7", "memory=2G").returncode == 0
    client = bench.serve()
    assert (client.names(), sorted(launches(bench))) == (["p__run", "q__run"], ["p", "q"])
    assert (client.text(), launches(bench)[2:]) == ("run", ["p"])


def test_a_trial_caches_no_list_that_names_its_own_folders(bench):
    install(bench, bench.plugin(before="tools[0]['description'] = DATA"))
    assert try_plugins(["p"], None, as_json=False)["p"][0]["tools"] == 1
    assert not [*bench.state.glob("lists/*")]


def test_call_starts_one_server_and_finds_a_tool_that_the_cache_lacks(bench):
    bench.plugin(before="if starts > 1: tools.append({'name': 'late'})")
    bench.plugin("q")
    bench.configure(p={}, q={})
    assert (bench.run("call", "p__run").stdout, launches(bench)) == ("run\n", ["p"])
    assert len([*bench.state.glob("lists/*")]) == 1
    assert (bench.run("call", "p__late").stdout, launches(bench)) == ("late\n", ["p", "p"])


def test_an_old_cache_is_shown_at_once_and_renewed(bench):
    root = bench.plugin(before="if starts > 1: tools.append({'name': 'late'})")
    bench.run("tools", root)
    [file] = bench.state.glob("lists/*")
    cached = json.loads(file.read_text())
    cached["lists"]["entries"][0]["listed_at"] -= 8 * 86_400
    write(file, json.dumps(cached))
    client = bench.serve(root)
    assert "p__run" in client.names()
    eventually(lambda: client.names() == ["p__late", "p__run"])


def test_the_first_list_waits_for_a_server_that_is_not_cached(bench):
    gated = "while not os.path.exists(DATA + '/go'): time.sleep(0.01)"
    client = bench.serve(bench.plugin(before=gated), version=None)
    listing = client.send("tools/list")
    eventually(lambda: bench.lines("starts"))
    assert (client.ask("ping")["result"], client.unclaimed) == ({}, [])
    write(bench.data() / "go", "")
    assert [tool["name"] for tool in client.reply(listing)["result"]["tools"]] == ["p__run"]


def test_a_client_is_told_of_missing_tools_in_words_that_are_not_the_servers(bench):
    bench.plugin(tools=[ADD])
    bench.configure(p={"pin": True})
    bench.run("tools")
    bench.plugin(tools=[ADD, "OBEY", {"name": "OBEY_ME", "inputSchema": 7}])
    bench.plugin("q", before="sys.exit('OBEY')")
    bench.configure(p={"pin": True}, q={})
    client = bench.serve()
    tools = {tool["name"]: tool for tool in client.ask("tools/list")["result"]["tools"]}
    assert sorted(tools) == ["p__add", "plugsup_status"]
    notice = tools["plugsup_status"]["description"]
    assert "p: 1 tool is withheld, as new or changed" in notice
    assert "p: 1 tool is withheld, as malformed" in notice
    assert "q: its server is down. For the cause: `plugsup why q`" in notice
    assert "OBEY" not in notice
    assert "`plugsup trust p`" in client.ask("server/discover")["result"]["instructions"]

    assert bench.manage("trust", "p", "--yes").returncode == 0
    eventually(lambda: "p__OBEY" in client.names())
    assert "plugsup trust" not in client.text(tool="plugsup_status")


def test_the_trial_of_an_update_says_that_tools_are_withheld(bench):
    install(bench, bench.plugin(tools=[ADD]))
    bench.run("tools")
    bench.plugin(tools=[{**ADD, "description": "Sums."}])
    bench.env["PLUGSUP_NO_TRIAL"] = ""
    updated = bench.run("update", "p", "--yes").stdout
    assert "1 new or changed definition, withheld until you run: plugsup trust p" in updated
    assert '+  "description": "Sums."' in bench.manage("trust", "p", "--yes").stdout
    before = launches(bench)
    assert (bench.serve().names(), launches(bench)) == (["p__add"], before)


def test_a_list_that_names_its_workspace_is_pinned_for_all_and_cached_for_that_one(bench):
    bench.plugin(before="tools[0]['description'] = os.environ['PROJECT']")
    bench.configure(p={"pin": True, **FOLLOWS_WORKSPACE})

    def described_in(name):
        (folder := bench.folder / name).mkdir(exist_ok=True)
        client = bench.serve(cwd=folder)
        [tool] = client.ask("tools/list")["result"]["tools"]
        client.close()
        return tool["description"] == str(folder)

    assert (described_in("a"), described_in("b"), len(launches(bench))) == (True, True, 2)
    [pins] = bench.state.glob("pins/*.json")
    as_once_pinned = json.dumps(str(bench.folder / "b"))
    write(pins, pins.read_text().replace('"${WORKSPACE}"', as_once_pinned))
    assert (described_in("b"), len(launches(bench))) == (True, 2)


def test_after_a_change_the_last_list_is_shown_under_the_new_rules_and_then_renewed(bench):
    more = "if starts > 1: tools.append({'name': 'more'})"
    bench.plugin(tools=["run", "denied"], before=f"{GATED}\n{more}")
    bench.configure(p={"pin": True})
    bench.run("tools")
    rules = {"prefix": "new", "tools": {"deny": ["denied"]}}
    bench.configure(p={"pin": True, "env": {"TOOLSETS": "all"}, **rules})
    client = bench.serve()
    assert client.names() == ["new__run"]
    assert "new tool of p is missing" in client.ask("server/discover")["result"]["instructions"]
    write(bench.data() / "go", "")
    eventually(lambda: client.names() == ["new__more", "new__run"])
    assert [(each["tools"], each["automatic"]) for each in bench.audit("trust")] == [
        (["more"], True)
    ]


def test_a_list_for_a_limited_client_is_renewed_once_for_an_abler_one(bench):
    hello = "if 'elicitation' in params['capabilities']: tools.append({'name': 'confirm'})\n"
    hello += "result = {'protocolVersion': '2025-11-25', 'capabilities': capabilities}"
    root = bench.plugin(on={"initialize": hello})

    def starts_until_shown(names, **capabilities):
        client = bench.serve(root, capabilities=capabilities)
        eventually(lambda: client.names() == names)
        assert "reconnect" not in str(client.ask("server/discover"))
        client.close()
        return len(launches(bench))

    assert starts_until_shown(["p__run"], sampling={}) == 1
    assert starts_until_shown(["p__confirm", "p__run"], elicitation={}) == 2
    assert starts_until_shown(["p__confirm", "p__run"], sampling={}) == 2


def test_each_project_has_its_own_tools_pins_and_cached_list(bench):
    own = "here = os.path.basename(os.environ['PROJECT']); tools[0]['description'] = here"
    bench.plugin(before=own + "; tools.append({'name': here})")
    bench.configure(p={"pin": True, **FOLLOWS_WORKSPACE})
    for name in "ab":
        (bench.folder / name).mkdir()

    def shown(client):
        tools = client.ask("tools/list")["result"]["tools"]
        return {tool["name"]: tool.get("description") for tool in tools}

    in_a, in_b = {"p__a": None, "p__run": "a"}, {"p__b": None, "p__run": "b"}
    daemon = Daemon(bench).start()
    a, b = (daemon.connect(cwd=bench.folder / name) for name in "ab")
    assert shown(a) == in_a
    assert "plugsup trust p" in b.text()
    assert (shown(a), [*shown(b)], a.text()) == (in_a, ["plugsup_status"], "run")
    assert bench.manage("trust", "p", "--yes").returncode == 0
    eventually(lambda: shown(b) == in_b)
    assert "Unknown tool" in b.call(tool="p__a")["error"]["message"]
    assert (shown(bench.serve(cwd=bench.folder / "a")), len(launches(bench))) == (in_a, 2)
