"""Servers whose entries name a registry or a repository of their own."""

import json
import shlex

import pytest

from supervisor.packages.commands import PackageRequest
from supervisor.packages.mirrors import _with_npm_request
from tests.packages.test_preparing import command, prepared
from tests.support.registries import NODE_SERVER, TOKEN, Registry, source_of
from tests.support.workbench import write


@pytest.fixture
def private(bench, registry):
    with Registry(bench) as running:
        yield running


def follow(bench, message):
    """Run the command with which a message ends."""
    words = shlex.split(message[message.index("plugsup prepare") :])
    return prepared(bench, *words[2:])


def test_a_named_registry_needs_consent_and_is_never_replaced_by_the_default(
    bench, registry, private
):
    registry.npm("a", "9.0.0"), registry.wheel("b", "9.0")
    private.npm("a"), private.wheel("b")
    servers = {
        "n": command("npx a", env={"NPM_CONFIG_REGISTRY": f"{private.url}/npm/"}),
        "u": command(f"uvx --default-index corp={private.url}/simple b"),
    }
    root = bench.plugin(servers=servers)
    write(root / ".npmrc", f"//{private.host}/:_authToken=${{CORP}}")
    env = {"UV_INDEX_CORP_USERNAME": "me", "UV_INDEX_CORP_PASSWORD": "{{cred:CORP}}"}
    bench.configure(p={"secrets": ["CORP"], "env": env})
    bench.manage("secret", "set", "CORP", "--file", input=TOKEN)
    refused = prepared(bench)
    assert (
        f"from {private.host}. To fetch from there, and send it ${{CORP}}"
        in refused["n"]["message"]
    )
    assert not registry.requests + private.requests

    outcomes = follow(bench, refused["u"]["message"])
    assert [each["packages"] for each in outcomes.values()] == [["a@1.0.0"], ["b==1.0"]]
    assert not registry.requests
    assert [each["host"] for each in bench.audit("source")] == [private.host] * 2

    # A variable that the user grants later counts too, and needs no further consent.
    bench.configure(p={"env": {"npm_config_registry": f"{registry.url}/npm/"}})
    bench.plugin(servers={"n": command("npx a")})
    assert prepared(bench)["n"]["packages"] == ["a@9.0.0"]


def test_the_users_logins_stay_away_from_a_host_that_the_plugin_chose(
    bench, registry, private, monkeypatch
):
    private.wheel("b")
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", TOKEN)
    write(bench.home / ".netrc", f"default login me password {TOKEN}\n")
    index = f"corp={private.url}/simple"
    root = bench.plugin(servers={"s": command(f"uvx --index {index} b==1.0")})
    assert prepared(bench, root, "--allow-source", private.host)["s"]["state"] == "failed"
    assert {login for _, login in private.requests} == {None}
    # The same settings do log in where the user has named the index.
    monkeypatch.setenv("UV_INDEX", index)
    bench.plugin(servers={"s": command("uvx b==1.0")})
    assert prepared(bench, root)["s"]["state"] == "prepared"


def test_a_plugin_cannot_send_its_registry_a_secret_that_it_lacks(bench, registry, private):
    bench.manage("secret", "set", "OTHER", "--file", input=TOKEN)
    root = bench.plugin(servers={"s": command(f"npx --registry {private.url} a")})
    write(root / ".npmrc", "_authToken={{cred:OTHER}}")
    outcome = prepared(bench, root, "--allow-source", private.host)["s"]
    assert ("OTHER, which it is not granted" in outcome["message"], private.requests) == (True, [])


def test_uvx_is_not_left_to_ignore_pips_index(bench, registry):
    bench.plugin(servers={"s": command("uvx b", env={"PIP_INDEX_URL": "https://corp.invalid"})})
    bench.configure(p={})
    assert "uv itself would ignore its PIP_INDEX_URL" in bench.run("tools").stderr


def test_repositories_are_built_by_consent_at_the_named_version(bench, registry, private):
    write(bench.home / ".netrc", f"machine 127.0.0.1 login me password {TOKEN}\n")
    registry.npm("dep"), registry.wheel("dep"), registry.wheel("py", "9.0")
    inner = private.repository("inner", source_of("inner", "1.0"), "v1")
    source = source_of("py", "1.0", requires=["dep", f"inner @ git+{inner}"])
    python = private.repository("py", {f"sub/{name}": text for name, text in source.items()}, "v1")
    private.repository("py", {"sub/backend.py": "broken"}, "v2")
    manifest = {"name": "js", "version": "1.0.0", "bin": "out.js", "dependencies": {"dep": "1"}}
    manifest["scripts"] = {"prepare": "cp in.js out.js"}
    node = private.repository(
        "js", {"package.json": json.dumps(manifest), "in.js": NODE_SERVER}, "v1"
    )
    servers = {
        "u": command(f"uvx --from git+{python}@v1#subdirectory=sub py"),
        "n": command(f"npx git+{node}"),
    }
    bench.plugin(servers=servers)
    bench.configure(p={})
    outcomes = follow(bench, prepared(bench)["u"]["message"])
    assert outcomes["n"]["message"].endswith("may make it: plugsup prepare p --scripts")
    outcomes = follow(bench, outcomes["u"]["message"])
    assert [each["message"] for each in outcomes.values()] == ["", ""]
    assert outcomes["u"]["packages"][0].startswith("py==1.0 (")
    client = bench.serve()
    assert (
        client.text("import importlib.metadata as m; text = m.version('inner')", tool="p__u__run")
        == "1.0"
    )
    assert client.text("text = require('dep/package.json').version", tool="p__n__run") == "1.0.0"


def test_a_granted_token_is_kept_for_the_registries_that_are_in_use():
    options = {f"//{host}/:_authToken": ["word"] for host in ("named", "own", "named.lure")}
    request = PackageRequest(
        "npm", ("a",), "", 1, options={"@b:registry": ["https://named"], **options}
    )
    users = {"registry": ["https://own/"], "_authToken": ["unbound"], "key": ["private"]}
    assert sorted(_with_npm_request(users, request)) == [
        "//named/:_authToken",
        "//own/:_authToken",
        "@b:registry",
        "registry",
    ]


def test_a_config_that_a_variable_leads_to_is_not_passed_over(bench):
    root = bench.plugin(servers={"s": command("npx a", env={"HOME": "${PLUGIN_ROOT}/home"})})
    write(root / "home/.npmrc", "registry=https://corp.invalid")
    assert "its HOME leads to .npmrc" in prepared(bench, root)["s"]["message"]


def test_an_npmrc_that_a_prefix_leads_to_is_not_passed_over(bench):
    project = write(bench.folder / "project/.npmrc", "registry=https://corp.invalid").parent
    root = bench.plugin(servers={"s": command(f"npx --prefix {project} a")})
    assert "its --prefix leads to an .npmrc" in prepared(bench, root)["s"]["message"]
