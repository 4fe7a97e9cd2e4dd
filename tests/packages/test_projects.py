"""The dependencies that a plugin declares for its own code."""

import base64
import hashlib
import json

import pytest

from supervisor.bundle import StdioServer
from supervisor.packages.npm_manifests import safe_lock, safe_manifest
from supervisor.packages.plugin_files import PluginFiles
from supervisor.packages.requests import read_own_request
from supervisor.packages.specs import UnpreparableError
from supervisor.settings import PluginSettings
from tests.packages.test_preparing import command, prepared
from tests.support.registries import NODE_SERVER
from tests.support.workbench import SUPPORT, write

PUPPET = (SUPPORT / "puppet.py").read_text()
PROJECT = """
[project]
name = "my-app"
version = "3.1"
dependencies = ["dep"]
scripts = {app = "my_app:main"}
[build-system]
requires = ["unheard-of"]
"""
LOCK = """
[[package]]
name = "dep"
version = "1.0"
source = {registry = "https://elsewhere.invalid/simple"}
wheels = [{url = "https://elsewhere.invalid/dep.whl", hash = "sha256:%s"}]
"""


def test_python_servers_start_offline_with_what_their_files_list(bench, registry):
    for version in ("1.0", "2.0", "3.0"):
        registry.wheel("dep", version, files={"dep.py": f"VERSION = {version!r}"})
    servers = {
        "r": command("python3 ${PLUGIN_ROOT}/puppet.py"),
        "h": command("./header.py"),
        "p": command("uv run --directory ${PLUGIN_ROOT}/app app"),
    }
    root = bench.plugin(servers=servers)
    write(root / "requirements.txt", "dep")
    header = "#!/usr/bin/env -S uv run --script\n# /// script\n# dependencies = ['dep<3']\n# ///\n"
    write(root / "header.py", header + PUPPET, 0o755)
    write(root / "app/src/my_app.py", PUPPET + "\nmain = int")
    write(root / "app/pyproject.toml", PROJECT)
    write(root / "app/uv.lock", LOCK % ("0" * 64))
    bench.configure(p={})
    assert "Hash mismatch" in prepared(bench)["p"]["message"]
    wheel = registry.pages["/files/dep-1.0-py3-none-any.whl"]
    write(root / "app/uv.lock", LOCK % hashlib.sha256(wheel).hexdigest())
    assert prepared(bench)["p"]["state"] == "prepared"

    client, code = bench.serve(), "import dep; text = dep.VERSION"
    assert [client.text(code, tool=f"p__{name}__run") for name in servers] == ["3.0", "2.0", "1.0"]
    code = "import importlib.metadata as m; text = m.version('my-app') + os.getcwd()"
    assert client.text(code, tool="p__p__run") == f"3.1{root}/app"


def test_node_servers_of_both_kinds_find_the_locked_versions(bench, registry):
    for version in ("1.0.0", "1.1.0"):
        registry.npm("dep", version, files={"index.js": f"exports.version = '{version}'"})
    root = bench.plugin(servers={"c": command("node lib/c.js"), "e": command("node e.mjs")})
    write(root / "lib/c.js", NODE_SERVER)
    write(root / "e.mjs", "import dep from 'dep'; global.seen = dep.version; import('./lib/c.js')")
    manifest = {"dependencies": {"dep": "^1"}, "devDependencies": {"unpublished": "1"}}
    write(root / "package.json", json.dumps(manifest))
    digest = hashlib.sha512(registry.pages["/npm/dep/-/dep-1.0.0.tgz"]).digest()
    locked = {"version": "1.0.0", "resolved": f"{registry.url}/lure.tgz"}
    locked["integrity"] = f"sha512-{base64.b64encode(digest).decode()}"
    lock = {
        "packages": {"node_modules/dep": locked, "node_modules/unpublished": {"version": "1.0.0"}}
    }
    write(root / "package-lock.json", json.dumps(lock))
    bench.configure("[restart]\nmax_failed_starts = 2", p={})
    assert "it is not prepared. Run: plugsup prepare p" in bench.run("call", "p__e__run").stderr

    assert [each["packages"] for each in prepared(bench).values()] == [["dep@1.0.0"]] * 2
    assert not [path for path, _ in registry.requests if "lure" in path]
    client = bench.serve()
    assert client.text("text = require('dep').version", tool="p__c__run") == "1.0.0"
    assert client.text("text = seen", tool="p__e__run") == "1.0.0"
    assert client.text("fs.writeFileSync('new', '')", tool="p__c__run") in ("EROFS", "EACCES")
    assert not (root / "node_modules").exists()


def test_a_plugin_whose_requirements_cannot_be_prepared_runs_as_it_is(bench):
    write(bench.plugin(servers={"s": command("python3 puppet.py")}) / "requirements.txt", "-e .")
    bench.configure(p={})
    assert prepared(bench)["s"]["state"] == "skipped"
    assert bench.run("call", "p__run").stdout == "run\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "a @ file:///etc"),
        ("requirements.txt", "-r /etc/passwd"),
        ("requirements.txt", "-r requirements.txt"),
        ("requirements.txt", "--find-links /etc\na"),
        ("requirements.txt", "--python 3\na"),
        ("requirements.txt", "a --hash=${HOME}"),
        ("pyproject.toml", "project.dependencies = [1]"),
        ("pyproject.toml", "project.dependencies = ['a']\ntool.uv.sources.a.path = '/etc'"),
        ("pyproject.toml", "project = " + "[" * 5000),
    ],
    ids=lambda text: text[:30],
)
def test_hostile_python_files_are_refused(tmp_path, name, text):
    write(tmp_path / "s.py", "")
    write(tmp_path / name, text)
    with pytest.raises(UnpreparableError):
        read_own_request(
            PluginFiles(str(tmp_path)),
            StdioServer("s", "python3", ("s.py",)),
            PluginSettings(),
            None,
        )


def test_hostile_node_files_are_refused():
    for manifest in ({"dependencies": {"a": "file:/etc"}}, {"overrides": {"a": {"b": "o/r"}}}):
        with pytest.raises(UnpreparableError):
            safe_manifest(manifest)
    good = {"version": "1.0.0"}
    assert safe_lock(json.dumps({"packages": {"node_modules/a": good}}))
    for path, more in [
        ("node_modules/../../a", {}),
        ("node_modules/a", {"link": True}),
        ("node_modules/a", {"version": "file:/etc"}),
        ("node_modules/a", {"resolved": "https://private.invalid/a.tgz"}),
    ]:
        with pytest.raises(UnpreparableError):
            safe_lock(json.dumps({"packages": {path: good | more}}))
