"""Grants under `~` in a child's HOME, its working folder, and the files it leaves in TMPDIR."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from supervisor import open_kernel
from supervisor.launch import RefusedError, folders, temp
from supervisor.launch.advice import advise_on_home
from supervisor.launch.containment import pin_exactly
from supervisor.launch.grants import OpenedGrants
from supervisor.launch.home.guard import LinkGuard
from supervisor.launch.working_folder import pin_granted_cwd
from supervisor.layout import HostPaths
from supervisor.settings import Grants
from tests.support.workbench import SUPPORT, run, write

HOME = "home = os.environ['HOME']\n"


async def text(code, **options):
    """Run code in a new process of the plugin p."""
    async with open_kernel(**options) as kernel:
        return (await run(kernel, HOME + code)).text


def child_home(bench):
    [home] = (bench.state / "homes").iterdir()
    return home


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


async def test_a_grant_is_in_home_until_it_is_revoked(bench, tier):
    for name in (".aws/config", ".config/gh/hosts", ".config/other/key", ".gitconfig"):
        write(bench.home / name, name)
    bench.plugin()
    bench.configure(p={"read": ["~/.aws", bench.home / ".gitconfig", "~/.config/gh"]})
    names = [".aws/config", ".config/gh/hosts", ".gitconfig"]
    read = f"text = [open(home + '/' + name).read() for name in {names}]"
    assert await text(read, sandbox=tier) == str(names)
    assert "Error" in await text("open(home + '/.aws/config', 'a')", sandbox=tier)
    assert os.listdir(child_home(bench) / ".config") == ["gh"]
    bench.configure(p={})
    assert await text("text = os.listdir(home)", sandbox=tier) == "[]"
    assert (bench.home / ".aws/config").exists()


async def test_a_wider_grant_takes_the_place_of_the_links_inside_it(bench):
    file = write(bench.home / "project/src/file", "")
    bench.plugin()
    for write_grants in ([], ["~/project"]):
        bench.configure(p={"read": [file], "write": write_grants})
        await text("")
    await text("open(home + '/project/new', 'w')")
    assert (bench.home / "project/new").exists()


async def test_what_home_has_stays_and_gains_only_what_it_lacks(bench):
    for name in (".netrc", ".aws/config", ".aws/credentials", ".kube/config"):
        write(bench.home / name, "users")
    bench.plugin()
    bench.configure(p={})
    await text("os.mkdir(home + '/.kube')")
    own = [write(child_home(bench) / name, "own") for name in (".netrc", ".aws/config")]
    bench.configure(p={"read": ["~/.netrc", "~/.aws", "~/.kube"]})
    names = ".netrc", ".aws/config", ".aws/credentials", ".kube/config"
    read = f"text = [open(home + '/' + name).read() for name in {names}]"
    assert await text(read) == "['own', 'own', 'users', 'users']"
    grants = Grants(read=tuple(str(bench.home / name) for name in (".netrc", ".kube")))
    [advice] = advise_on_home(grants, None, str(child_home(bench)))
    assert advice.endswith(f"move away {own[0]}")
    bench.configure(p={})
    await text("")
    assert tree(child_home(bench)) == [".aws", ".aws/config", ".netrc"]
    assert [file.read_text() for file in own] == ["own", "own"]


@pytest.mark.parametrize("tier", ["namespace"], indirect=True)
async def test_a_wide_read_grant_leaves_programs_room_for_their_own_state(bench, tier):
    for name in ("docs/a", ".npm/cache", ".config/gh/hosts"):
        write(bench.home / name, "users")
    bench.plugin()
    bench.configure(p={"read": ["~", "~/.config"]})
    code = "os.mkdir(home + '/.npm'); os.mkdir(home + '/.config/own')\n"
    code += "text = open(home + '/docs/a').read() + open(home + '/.config/gh/hosts').read()"
    assert await text(code, sandbox=tier) == "usersusers"


async def test_no_symlink_that_a_child_planted_in_its_home_is_followed(bench):
    write(bench.home / ".config/gh/hosts", "")
    write(bench.home / ".gitconfig", "[user]\nname = Pat\n")
    (project := bench.home / "project").mkdir()
    canary = write(bench.folder / "canary/file", "canary").parent
    (canary / "link").symlink_to("/target")
    bench.plugin()
    bench.configure(p={"read": ["~/.config/gh"], "write": [project]})
    await text("")
    home = child_home(bench)
    assert (home / ".config/gh").is_symlink()
    assert (home / ".plugsup/git/0").exists()

    for name, target in {
        ".config": canary,
        ".plugsup/git": canary,
        ".gitconfig": canary / "file",
    }.items():
        (home / name).rename(home / f"{name}.old")
        (home / name).symlink_to(target)
    names = ".config/link", f"{canary}/link", os.path.relpath(canary / "link", home)
    forged = [{"name": name, "target": "/target", "grant": "/gone"} for name in names]
    write(home / ".plugsup/links.json", json.dumps({"version": 1, "links": forged}))
    assert await text("") == "run"
    assert (tree(canary), (canary / "file").read_text()) == (["file", "link"], "canary")


@pytest.mark.parametrize("is_guarded", [True, False])
async def test_saving_by_rename_fails_rather_than_replace_the_link(bench, monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(LinkGuard, "handle", lambda *_: False)
    write(bench.home / "notes.json", "old")
    bench.plugin()
    bench.configure(p={"write": ["~/notes.json"]})
    outcome = await text("open(home + '/new', 'w'); os.rename(home + '/new', home + '/notes.json')")
    assert ("busy" in outcome) == (child_home(bench) / "notes.json").is_symlink() == is_guarded


async def test_linked_files_are_neither_counted_nor_deleted_with_the_home(bench):
    big = write(bench.home / "docs/big", "x" * (2 << 20))
    bench.plugin()
    bench.configure(p={"write": ["~/docs"], "disk": "1M"})
    for _ in range(2):
        assert await text("text = os.path.getsize(home + '/docs/big')") == str(2 << 20)
    folders.remove_tree(str(child_home(bench)))
    assert big.exists()


async def test_the_children_of_two_workspaces_keep_their_links(bench):
    bench.plugin()
    bench.configure(p={"read": ["${WORKSPACE}"]})
    for name in "ab":
        await text("", workspace=write(bench.home / "src" / name / "file", "").parent)
    assert sorted(os.listdir(child_home(bench) / "src")) == ["a", "b"]


def test_an_added_server_starts_where_it_can_write(bench):
    (project := bench.folder / "project").mkdir()
    puppet = write(bench.folder / "code/puppet.py", (SUPPORT / "puppet.py").read_text())
    added = bench.manage("add", "p", "--grant", "--yes", "--", sys.executable, puppet, "{}")
    assert added.returncode == 0, added.stderr
    call = "call", "p__run", json.dumps({"code": "os.mkdir('logs'); text = os.getcwd() == DATA"})
    assert bench.run(*call, cwd=project).stdout == "True\n"
    bench.manage("grant", "p", "--write", "${WORKSPACE}")
    assert bench.run(*call, cwd=project).stdout == "False\n"
    assert (project / "logs").is_dir()


@pytest.mark.parametrize("more", [[], ["${WORKSPACE}"]])
def test_a_pinned_tool_that_names_its_folders_works_in_every_project(bench, more):
    describe = "tools[0]['description'] = f\"In {os.getcwd()}, or {os.environ['TMPDIR']}/a.\""
    puppet = write(bench.folder / "code/puppet.py", (SUPPORT / "puppet.py").read_text())
    server = sys.executable, puppet, json.dumps({"before": describe}), *more
    bench.manage("add", "p", "--write", "${WORKSPACE}", "--grant", "--yes", "--", *server)
    for name in "ab":
        (project := bench.folder / name).mkdir()
        assert f"In {project}, or " in bench.run("tools", "--json", cwd=project).stdout
    assert list(bench.state.glob("pins/*.json"))


LEAVE = "text = os.environ['TMPDIR'] + '/shot.png'; open(text, 'w').write('x' * {})"


def test_a_file_in_tmpdir_is_there_for_the_client_after_the_server_has_gone(bench, tier, account):
    call = "call", "p__run", json.dumps({"code": LEAVE.format(3)})
    shot = Path(bench.run(*call, "--plugin", bench.plugin(), "--sandbox", tier).stdout.strip())
    assert len(os.fsencode(shot.parent)) <= temp.MAX_PATH_BYTES
    assert shot.read_text() == "xxx"
    folders.trim_kept_folders(HostPaths(str(bench.state)), str(bench.plugins / "p"), room=0)
    assert not os.path.lexists(shot.parent)


async def test_kept_files_go_when_they_are_over_the_quota_or_old(bench, monkeypatch):
    bench.plugin()
    bench.configure(p={"temp": "1M"})
    monkeypatch.setattr(folders, "temp_link", lambda path: f"{bench.folder}/link-{Path(path).name}")
    monkeypatch.setattr(temp, "MAX_PATH_BYTES", 0)
    (dead := bench.folder / "link-12345678").symlink_to("/gone/temp/12345678")
    shots = [Path(await text(LEAVE.format(400_000))) for _ in range(3)]
    assert [shot.exists() for shot in shots] == [False, True, True]
    assert dead.is_symlink()
    monkeypatch.setattr(folders, "KEPT_SECONDS", 0)
    await text("")
    assert list(bench.folder.glob("link-*")) == []
    assert [*(bench.state / "temp").iterdir(), *(bench.state / "kept").iterdir()] == []


def test_a_cwd_must_lie_in_a_granted_folder(bench):
    project = write(bench.folder / "project/src/file", "").parents[1]
    (project / "out").symlink_to(bench.home)
    granted = OpenedGrants(writable=(pin_exactly(str(project), fds := ExitStack()),))
    with fds:
        assert pin_granted_cwd(f"{project}/src", granted, fds).path == f"{project}/src"
        for cwd in (f"{project}/out", f"{project}/..", str(bench.home)):
            with pytest.raises(RefusedError, match="lies in no granted folder"):
                pin_granted_cwd(cwd, granted, fds)
