"""`plugsup init`, and the plugins that it generates."""

import json
import subprocess
import sys

import pytest

ALL = "--skill", "--server", "--extension"


def check(bench, root):
    done = bench.manage("check", "--strict", "--json", root)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def test_the_generated_test_passes(bench):
    root = bench.folder / "My Plugïn 😀"
    made = json.loads(bench.manage("init", root, *ALL, "--json").stdout)
    assert (made["name"], made["path"]) == ("my-plugin", str(root))
    done = subprocess.run([sys.executable, root / "test_plugin.py"], capture_output=True, text=True)
    assert (done.returncode, "Ran 3 tests" in done.stderr) == (0, True), done.stderr
    files = {str(each.relative_to(root)) for each in root.rglob("*") if each.is_file()}
    assert files == {*made["files"]}
    assert {each.name for each in bench.folder.iterdir()} == {"home", root.name}


@pytest.mark.parametrize("flags", [(), *((flag,) for flag in ALL), ALL])
def test_each_part_comes_only_when_chosen(bench, flags):
    root = bench.folder / "new" / "p"
    assert "test_plugin.py" in bench.manage("init", root, *flags).stdout
    report, test = check(bench, root), (root / "test_plugin.py").read_text()
    for flag in ALL:
        assert bool(report[f"{flag[2:]}s"]) == (flag in (flags or ALL[:2]))
    assert ("greet" in test) == bool(report["servers"])
    compile(test, "test_plugin.py", "exec")
    assert "@" not in test + (root / "README.md").read_text()


@pytest.mark.parametrize(
    ("folder", "name"),
    [("_a..b--c_", "a-b-c"), ("Straße", "strasse"), ("123", "123"), ("x" * 31 + " y", "x" * 31)],
)
def test_the_name_comes_from_the_folder(bench, monkeypatch, folder, name):
    (bench.folder / folder).mkdir()
    monkeypatch.chdir(bench.folder / folder)
    bench.manage("init", ".")
    report = check(bench, ".")
    assert (report["name"], report["skills"]) == (name, [name])


def test_a_folder_that_gives_no_name_is_refused(bench):
    done = bench.manage("init", bench.folder / "日本語")
    assert (done.returncode, "none of a-z and 0-9" in done.stderr) == (1, True)
    assert not (bench.folder / "日本語").exists()


@pytest.mark.parametrize("obstacle", ["README.md", "skills", "server.py"])
def test_nothing_is_written_if_anything_is_in_the_way(bench, obstacle):
    path = bench.home / obstacle
    path.symlink_to("nowhere") if obstacle == "server.py" else path.write_text("mine")
    done = bench.manage("init", bench.home)
    assert (done.returncode, f"{path} exists" in done.stderr) == (1, True)
    assert list(bench.home.iterdir()) == [path]
    path.rename(bench.home / "aside")
    assert bench.manage("init", bench.home).returncode == 0
