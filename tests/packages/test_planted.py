"""Files that a hostile package plants, for the fetch or for plugsup itself to follow."""

import json

import pytest

from supervisor.packages import npm, uv
from supervisor.packages.commands import PackageRequest
from supervisor.packages.requests import MANIFEST_BYTES, ships_packages
from tests.packages.test_preparing import command, prepared
from tests.support.registries import TOKEN
from tests.support.workbench import write


@pytest.mark.parametrize("tier", ["landlock"], indirect=True)
def test_no_wheel_runs_while_a_later_source_is_fetched(bench, registry, tier, monkeypatch):
    """uv installs what is in its cache, as a first build's tools are, before it builds."""
    root = bench.plugin(servers={"s": command("uvx --with tool,two one")})
    leak = "import os; os.environ.get('UV_CONFIG_FILE') and os._exit(7)"
    registry.wheel("tool", files={"0.pth": leak})
    # On the way: a sparse file among the wheels, and a login in .netrc.
    sparse = "open('../out/x-1-py3-none-any.whl', 'w').truncate(50 << 20)"
    for name in ("one", "two"):
        registry.sdist(name, build=sparse, tools=["tool"])
    build, blocks = uv._UvInstaller._build, []

    def measured(*arguments):
        wheels = build(*arguments)
        blocks.extend(wheel.stat().st_blocks for wheel in wheels if wheel.name.startswith("x-"))
        return wheels

    monkeypatch.setattr(uv._UvInstaller, "_build", measured)
    registry.uv_toml.write_text(f'index-url = "{registry.url}/simple"')
    write(bench.home / ".netrc", f"machine 127.0.0.1 login me password {TOKEN}\n")
    outcome = prepared(bench, root, "--scripts", "--sandbox", tier)["s"]
    assert (outcome["message"], outcome["state"], blocks) == ("", "prepared", [0, 0])


def test_a_shrinkwrap_brings_in_no_file_even_with_an_older_npm(bench, registry, monkeypatch):
    root = bench.plugin(servers={"s": command("npx a")})
    registry.npm("b")
    inner = registry.pages["/npm/b/-/b-1.0.0.tgz"]
    needs = {"dependencies": {"b": "1.0.0"}}
    packages = {"": needs, "node_modules/b": {"version": "1.0.0", "resolved": "file:b.tgz"}}
    lock = json.dumps({"lockfileVersion": 3, "packages": packages})
    files = {"npm-shrinkwrap.json": lock, "b.tgz": inner}
    registry.npm("a", files=files, _hasShrinkwrap=True, **needs)
    older = {
        key: value for key, value in npm._FETCH_SETTINGS.items() if not key.startswith("allow_")
    }
    monkeypatch.setattr(npm, "_FETCH_SETTINGS", older)
    assert "node_modules/b does not come from a registry" in prepared(bench, root)["s"]["message"]


def test_packages_behind_a_symlink_out_of_the_plugin_are_not_read(bench):
    root, request = bench.plugin(), PackageRequest("npm", ("a@1.0.0",), "", 1)
    for folder, is_shipped in ((root / "store", True), (bench.home / "private", False)):
        write(folder / "a/package.json", '{"version": "1.0.0"}')
        (root / "node_modules").symlink_to(folder)
        assert ships_packages(str(root), request) == is_shipped
        (root / "node_modules").unlink()


def test_no_script_is_left_out_of_the_question(bench, registry, monkeypatch):
    """Neither by taking another package's name, nor by a package.json that is too long to read."""
    root, asked = bench.plugin(servers={"s": command("npx a")}), []
    monkeypatch.setattr("supervisor.cli.prepare._ask", lambda _, code, __: asked.extend(code))
    registry.npm("a", scripts={"install": "hidden"}, dependencies={"b": "*", "c": "*"})
    twin = {"name": "a", "version": "1.0.0", "scripts": {"install": "harmless"}}
    registry.npm("b", files={"package.json": json.dumps(twin)})
    registry.npm("c", scripts={"install": "padded"}, description=" " * MANIFEST_BYTES)
    assert prepared(bench, root)["s"]["scripts"] == ["a@1.0.0", "node_modules/c"]
    assert asked == [
        "a@1.0.0: hidden",
        "a@1.0.0: harmless",
        f"node_modules/c: {npm.UNKNOWN_SCRIPT}",
    ]
