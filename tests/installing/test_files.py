"""Installing from folders and archives."""

import io
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from supervisor.install import budget
from tests.installing.sources import MANIFEST, failed_install, files, install, installed_plugins
from tests.support.workbench import write


def tar(bench, *members, mode="w:gz"):
    with tarfile.open(path := bench.folder / "p.tar.gz", mode) as archive:
        for name, content, facts in [("plugin.json", MANIFEST.encode(), {}), *members]:
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **facts}.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(content))
    return path


def zipped(bench, *members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path := bench.folder / "p.zip", "w") as archive:
        for name, content, mode in [("plugin.json", MANIFEST, 0), *members]:
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            archive.writestr(member, content, method)
    return path


def link(name, target, kind=tarfile.SYMTYPE):
    return name, b"", {"type": kind, "linkname": str(target)}


def test_a_folder_is_copied_without_what_leads_out_of_it(bench):
    root, secret = bench.plugin(), write(bench.home / "secret", "s")
    write(root / ".git/config", "credentials")
    write(root / "bin/rün me", "", 0o4777)
    links = {"in": "bin/rün me", "out": secret, "up": "..", "round": "../p/mcp.json"}
    links |= {"here": ".", "two-step": "here/..", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    facts = install(bench, root)
    expected = {"plugin.json", "mcp.json", "puppet.py", "bin", "bin/rün me", "in", "here"}
    assert files(facts) == expected
    assert facts["left_out"].keys() == {"out", "up", "round", "two-step", "loop", "pipe"}
    assert stat.S_IMODE(Path(facts["path"], "in").stat().st_mode) == 0o755


def test_what_is_no_plugin_or_holds_our_state_is_refused(bench):
    assert "does not exist" in failed_install(bench, bench.folder / "none")
    assert "--subdir" in failed_install(bench, bench.plugin().parent)
    assert "no plugin may read" in failed_install(bench, bench.plugin(folder=bench.folder))
    assert "bundled" in failed_install(bench, bench.plugin("todo"))
    (bench.plugins / "p/way").symlink_to(bench.plugin("q"))
    assert "no folder way" in failed_install(bench, bench.plugins / "p", "--subdir", "way")
    assert "See --max-size" in failed_install(bench, bench.plugins / "p", "--max-size", "1K")
    bench.configure(other={"path": bench.plugins / "p"})
    assert "`plugsup remove other` first" in failed_install(bench, bench.plugins / "p")
    assert bench.manage("remove", "other", "--purge").returncode == 1
    assert bench.manage("remove", "other").returncode == 0
    (bench.plugins / "p/way").unlink()
    assert bench.manage("install", bench.plugins / "p", "--yes").returncode == 0


def test_every_format_gives_the_digest_of_the_folder(bench, monkeypatch):
    monkeypatch.setattr(budget, "PROGRESS_SECONDS", 0)
    write(bench.plugin() / "é/run", "#!/bin/sh", 0o700)
    digests = set()
    for kind in ("zip", "tar", "gztar", "bztar", "xztar"):
        archive = shutil.make_archive(bench.folder / "a", kind, bench.plugins, "p")
        done = bench.manage("install", archive)
        digests.add(done.stdout.partition("sha256:")[2].split()[0])
        assert "Unpacking: 5 files" in done.stderr
    assert digests == {install(bench, bench.plugins / "p")["digest"].removeprefix("sha256:")}


def test_no_archive_writes_outside(bench):
    outside = write(bench.home / "kept", "mine")
    cases = {
        "leads outside": [[("../x", b"x", {})], [(str(outside), b"x", {})]],
        "both a symlink": [
            [link("a", bench.home), ("a/kept", b"x", {})],
            [link("a", outside), ("a", b"x", {})],
            [link("a", bench.home), link("a/new", "x")],
        ],
        "hard link to no file": [[link("a", outside), link("b", "a", tarfile.LNKTYPE)]],
        "a device": [[("d", b"", {"type": kind})] for kind in (tarfile.CHRTYPE, tarfile.FIFOTYPE)],
        "twice": [[("plugin.json", b"{}", {})]],
        "too long or deep": [[("a/" * 200 + "f", b"", {})]],
        "oversized header": [[("f", b"", {"pax_headers": {"comment": "x" * 100_000}})]],
    }
    for reason, archives in cases.items():
        for members in archives:
            assert reason in failed_install(bench, tar(bench, *members))
    assert "leads outside" in failed_install(bench, tar(bench, link("b", outside, tarfile.LNKTYPE)))
    assert "leads outside" in failed_install(bench, zipped(bench, ("..\\x", "", 0)))
    assert "a device" in failed_install(bench, zipped(bench, ("d", "", stat.S_IFBLK)))
    assert [each.read_text() for each in bench.home.iterdir()] == ["mine"]
    with tarfile.open(tar(bench, link("a", bench.home), ("a/kept", b"x", {}))) as unguarded:
        unguarded.extraction_filter = lambda member, _: member  # 3.11.2 has no `filter=`.
        unguarded.extractall(bench.folder / "unguarded")
    assert outside.read_text() == "x"


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_links_stay_inside_and_modes_are_plain(bench, kind):
    if kind == "tar":
        members = ("f", b"x", {"mode": 0o6777}), link("in", "f"), link("out", "../../..")
        archive = tar(bench, *members, link("g", "f", tarfile.LNKTYPE))
    else:
        links = ("in", "f", stat.S_IFLNK), ("out", "/", stat.S_IFLNK)
        archive = zipped(bench, ("f", "x", 0o6777), ("g", "x", 0o100), *links)
    facts = install(bench, archive)
    modes = {name: Path(facts["path"], name).stat().st_mode & 0o7777 for name in files(facts)}
    assert modes == {"plugin.json": 0o644, "f": 0o755, "g": 0o755, "in": 0o755}
    assert list(facts["left_out"]) == ["out"]


def test_no_archive_balloons_or_passes_for_whole(bench, monkeypatch):
    monkeypatch.setattr("supervisor.install.archive.ANY_RATIO_BYTES", 100_000)
    zeros = bytes(1_000_000)
    assert "would grow" in failed_install(bench, tar(bench, ("z", zeros, {})))
    assert "would grow" in failed_install(bench, zipped(bench, ("z", zeros, 0)))
    copies = (link(str(n), "z", tarfile.LNKTYPE) for n in range(50))
    assert "would grow" in failed_install(bench, tar(bench, ("z", zeros[:50_000], {}), *copies))
    assert "not deflated" in failed_install(bench, zipped(bench, method=zipfile.ZIP_BZIP2))
    whole = tar(bench, ("a", b"x" * 600, {}), mode="w").read_bytes()
    for damaged in (whole[:1024], whole[:1700], b"", b"PK\3\4", b"\x1f\x8b?"):
        (bench.folder / "cut.tar").write_bytes(damaged)
        assert "not a complete zip or tar" in failed_install(bench, bench.folder / "cut.tar")


def test_an_archive_comes_over_https_and_its_credentials_are_not_kept(bench, server):
    zipped(bench)
    write(bench.folder / "big.zip", "x" * 2000)
    server.redirects = {"/a.zip": "/p.zip", "/b.zip": f"{server.url}/p.zip".replace("s:", ":")}
    assert "not https" in failed_install(bench, f"{server.url}/b.zip")
    assert "See --timeout" in failed_install(bench, f"{server.url}/drip.zip", "--timeout", "0.3")
    assert "See --max-size" in failed_install(bench, f"{server.url}/big.zip", "--max-size", "1K")
    assert "Use https" in failed_install(bench, "http://example.invalid/p.zip")
    private = server.url.replace("//", "//me:hunter2@")
    assert "hunter" not in (output := failed_install(bench, f"{private}/none.zip?key=hunter3"))
    assert "404" in output
    server.wants = "Basic bWU6aHVudGVyMg=="
    facts = install(bench, f"{private}/a.zip?key=hunter3")
    assert ("/a.zip?key=hunter3", server.wants) in server.seen
    stored = [each.read_text() for each in bench.state.rglob("*") if each.is_file()]
    assert "hunter" not in str([facts, installed_plugins(bench), stored])
    assert "Give the same URL" in bench.manage("update", "p").stderr
    assert "401" in failed_install(bench, f"{server.url}/p.zip")
    write(bench.home / ".netrc", "machine 127.0.0.1 login me password hunter2", 0o600)
    assert "To replace it" in failed_install(bench, f"{server.url}/p.zip")
