"""`plugsup set`."""

import json
import tomllib

import pytest

from tests.support.workbench import puppet_server


def entry(bench):
    settings = tomllib.loads((bench.state / "config.toml").read_text())["plugins"]["p"]
    return {key: value for key, value in settings.items() if key != "path"}


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("call_timeout=2.5", {"call_timeout": 2.5}),
        ("memory=2G", {"memory": "2G"}),
        ("enabled=false", {"enabled": False}),
        ("scope=session", {"scope": "session"}),
        ("prefix=12", {"prefix": "12"}),
        ("prefix=", {"prefix": ""}),
        ("tools.deny=a, b*", {"tools": {"deny": ["a", "b*"]}}),
        ('tools.ask=["a,b"]', {"tools": {"ask": ["a,b"]}}),
        ("tools.ask=[a,b]", {"tools": {"ask": ["a", "b"]}}),
        ("tools.ask=[ab]x[cd]", {"tools": {"ask": ["[ab]x[cd]"]}}),
        ("tools.allow=", {"tools": {"allow": []}}),
        ('tools={deny=["a"]}', {"tools": {"deny": ["a"]}}),
        ("args=--name 'é b' x=1,2", {"args": {"s.1": ["--name", "é b", "x=1,2"]}}),
        ("cwd.s.1=~/notes", {"cwd": {"s.1": "~/notes"}}),
        ("env.A.B=true", {"env": {"A.B": "true"}}),
        ("headers.X-Key={{cred:K}}", {"headers": {"far": {"X-Key": "{{cred:K}}"}}}),
        ("options.a.depth=3", {"options": {"a": {"depth": 3}}}),
    ],
)
def test_a_value_is_read_by_the_type_of_its_key(bench, word, expected):
    far = {"type": "streamable-http", "url": "https://mcp.example.com/"}
    root = bench.plugin(servers={"s.1": puppet_server(), "far": far})
    done = bench.manage("set", root, word)
    assert done.returncode == 0, done.stderr
    assert entry(bench) == expected


@pytest.mark.parametrize(
    ("word", "status", "reason"),
    [
        ("call_timout=1", 2, "The nearest valid one is call_timeout"),
        ("tools.dney=a", 2, "The nearest valid one is deny"),
        ("--unset=tools.dney", 2, "The nearest valid one is deny"),
        ("--unset=memroy", 2, "The nearest valid one is memory"),
        ("call_timeout=-1", 2, "above 0"),
        ("call_timeout=1\ngate = true", 2, "above 0"),
        pytest.param("options=" + "[" * 600, 2, "expected a table", id="nested"),
        ("memory=512", 2, "512M"),
        ("enabled=nope", 2, "true or false"),
        ("enabled", 2, "KEY=VALUE"),
        ("memory+=2G", 2, "not a list"),
        ('tools.deny=["a"', 2, "write a list"),
        ("args=x", 2, "one of a, b"),
        ("args.a='x", 2, "no closing quotation"),
        ("cwd.a=$HOME", 2, "begins with /"),
        ("options.a+=[1]", 2, "not a list"),
        ("options.depth.a=1", 1, "depth is not a table"),
        ("env.=1", 2, "not a whole key"),
        ("env.A=\udcff", 2, "UTF-8"),
        ("path=/", 2, "cannot be set"),
        ("hosts=a b", 2, "a b"),
        ("write=~", 1, "your home folder"),
        ("tools.deny-=a", 1, "does not hold a"),
        ("enabled=false", 1, "revoke p --gate"),
    ],
)
def test_one_bad_word_changes_nothing(bench, word, status, reason):
    bench.plugin(servers={"a": puppet_server(), "b": puppet_server()})
    before = (config := bench.configure(p={"gate": True, "options": {"depth": 1}})).read_bytes()
    done = bench.manage("set", "p", "cpu=1", word)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert reason in done.stderr
    assert config.read_bytes() == before


def test_lists_grow_and_shrink_and_the_rest_of_the_file_stays(bench):
    text = f'[plugins.p]\npath = "{bench.plugin()}"\ncpu = 1\n[plugins.p.tools]\n'
    config = bench.configure(text + 'deny = [\n  "a", # why\n  "b",\n]\n\n# The end\n')
    words = "tools.deny+=c,a", "tools.deny-=b", "hosts+=a.example", "env.K=canary", "--unset=cpu"
    shown = bench.manage("set", "p", *words).stdout
    assert 'tools.deny = ["a", "c"]  (was ["a", "b"])' in shown
    assert "cpu = 2  (was 1)" in shown
    granted = {"hosts": ["a.example"], "env": {"K": "canary"}}
    assert entry(bench) == {"tools": {"deny": ["a", "c"]}, **granted}
    assert '"a", # why' in config.read_text()
    assert "# The end" in config.read_text()
    [record] = bench.audit("set")
    assert record["settings"]["hosts"] == ["a.example"]
    assert "canary" not in json.dumps(record)
    answer = json.loads(bench.manage("set", "p", "memory=2M", "--json").stdout)
    assert (answer["settings"], answer["daemon"]) == ({"memory": 2 << 20}, None)


def test_a_server_gets_the_arguments_and_the_folder_that_are_set(bench, monkeypatch):
    bench.plugin()
    bench.configure(p={})
    (folder := bench.folder / "my notes").mkdir()
    monkeypatch.chdir(bench.folder)
    args = "args=${PLUGIN_ROOT}/puppet.py {} ${WORKSPACE}"
    done = bench.manage("set", "p", args, "cwd=my notes", "read=${WORKSPACE}")
    assert done.returncode == 0, done.stderr
    code = json.dumps({"code": "text = f'{sys.argv[2]}|{os.getcwd()}'"})
    assert bench.run("call", "p__run", code, cwd=folder).stdout == f"{folder}|{folder}\n"


def test_a_disabled_plugin_runs_only_when_it_is_named(bench):
    root = bench.plugin()
    bench.plugin("q")
    bench.configure(p={"enabled": False}, q={})
    assert "p  disabled" in bench.manage("list").stdout
    assert "p__run" not in bench.run("tools").stdout
    assert "p__run" in bench.run("tools", root).stdout


def test_a_new_right_is_warned_of_once_and_no_header_is_shown(bench):
    bench.plugin(servers={"s": {"type": "streamable-http", "url": "http://127.0.0.1:1/mcp"}})
    bench.configure(p={"headers": {"s": {"X-Key": "canary"}}})
    words = "sandbox=none", "network=host", "argument_secrets=K", "headers.X-Key=new"
    done = bench.manage("set", "p", *words)
    for warning in ("no sandbox", "whole network", "`ps` shows it"):
        assert warning in done.stderr
    assert "canary" not in done.stdout
    assert bench.manage("set", "p", *words).stderr == ""


def test_an_entry_that_turns_a_bundled_plugin_on_says_so_once(bench):
    assert "jobs is now on" in bench.manage("set", "jobs", "priority=1").stderr
    assert bench.manage("set", "jobs", "priority=2").stderr == ""
    assert "spill is now on" in bench.manage("grant", "spill", "--env", "A=b").stderr
