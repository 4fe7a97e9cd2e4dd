"""Installations on disk: shared files, private copies, and a home that has moved."""

import json
import os
import shutil

import pytest

from supervisor.packages import delete_packages
from tests.packages.test_preparing import command, prepared

LIBRARY = "import lib, importlib.util as u; file = u.find_spec('lib').origin\n"


@pytest.mark.parametrize("tier", ["namespace"], indirect=True)
def test_identical_files_are_stored_once_and_no_plugin_gets_at_anothers(bench, registry, tier):
    registry.wheel("py", files={"lib.py": "WORD = 'original'"})
    roots = [bench.plugin(name, {"s": command("uvx py==1.0")}) for name in "pq"]
    bench.configure(p={}, q={})
    prepared(bench)
    for pattern in ("lib.py", "__pycache__/lib.*.pyc"):
        files = list(bench.state.glob(f"packages/*/*/*/tree/lib/*/site-packages/{pattern}"))
        assert [file.stat().st_nlink for file in files] == [3, 3]

    def run(plugin, code):
        return bench.run(
            "call", f"{plugin}__run", json.dumps({"code": LIBRARY + code})
        ).stdout.strip()

    links = "text = str(os.stat(file).st_nlink)\ntry: os.chmod(file, 0o666)\nexcept OSError: pass"
    assert run("p", links) == "3"
    for settings in ({"sandbox": "landlock"}, {"sandbox": "none"}, {"private_copy": True}):
        bench.configure(p=settings, q={})
        assert run("p", links) == "1"
    run("p", "open(file, 'w').write('WORD = \"changed\"')")
    assert [run(name, "text = lib.WORD") for name in "pq"] == ["changed", "original"]

    assert {file.stat().st_mode & 0o222 for file in bench.state.glob("shared-files/*/*")} == {0}

    counts = []
    for root in roots:
        delete_packages(str(bench.state), str(root))
        counts.append(len(list(bench.state.glob("shared-files/*/*"))))
    assert counts[0] > counts[1] == 0


def test_a_home_works_at_another_path_and_with_its_python_gone(bench, registry):
    registry.wheel("py")
    bench.plugin(servers={"s": command("uvx py==1.0")})
    bench.configure(p={})
    prepared(bench)
    moved = bench.folder / "l'autre état"
    shutil.copytree(bench.state, moved, symlinks=True)
    (record,) = moved.glob("packages/*/*/current.json")
    (link,) = moved.glob("packages/*/*/*/tree/bin/python")
    path = f"{os.path.dirname(os.readlink(link))}:{bench.env['PATH']}"
    bench.env |= {"PATH": path, "PLUGSUP_HOME": str(moved)}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"runtime": "/gone/python3"}))
    link.unlink()
    link.symlink_to("/gone/python3")
    done = bench.run("call", "p__run", json.dumps({"code": "text = sys.prefix"}))
    assert done.stdout.startswith(str(moved)), done.stderr
