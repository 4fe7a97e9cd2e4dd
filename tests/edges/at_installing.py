"""The limits in install.md and import.md."""

import io
import json
import os
import shutil
import tarfile
import zipfile

from tests.edges.edge import KIB, MIB, limit_test, padded
from tests.support.workbench import SCHEMAS, write

MANIFEST = json.dumps({"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "p"})


def refusal(done):
    return done.stderr + done.stdout if done.returncode else None


def install(bench, source):
    """Return the refusal, if any. A refusal must leave nothing, and an install be removable."""
    error = refusal(bench.manage("install", source, "--yes"))
    assert error or not refusal(bench.manage("remove", "p", "--purge"))
    assert not list(bench.state.rglob("plugin.json"))
    return error


def zipped(bench, files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path := bench.folder / "p.zip", "w", method) as archive:
        for name, content in {"plugin.json": MANIFEST, **files}.items():
            archive.writestr(name, content)
    return path


def import_error(bench, path, content):
    os.chdir(bench.folder)
    write(path, content.decode() if isinstance(content, bytes) else json.dumps(content))
    done = bench.manage("import", "claude-code", "--dry-run")
    return None if "This entry replaces s0" in done.stdout else done.stdout + done.stderr


def server_table(count=1, **more):
    return {"mcpServers": {f"s{n}": {"command": "cat", **more} for n in range(count)}}


@limit_test(1024 * MIB, "--max-size")
def test_bytes(bench, size):
    root = write(bench.folder / "p" / "plugin.json", MANIFEST).parent
    with open(root / "large", "wb") as file:
        file.truncate(size - len(MANIFEST))
    try:
        return install(bench, root)
    finally:
        shutil.rmtree(root)


@limit_test(100_000, "100,000")
def test_entries(bench, size):
    return install(bench, zipped(bench, dict.fromkeys(map(str, range(size - 1)), "")))


@limit_test(100, "too long or deep")
def test_path_steps(bench, size):
    return install(bench, zipped(bench, {"d/" * (size - 1) + "f": ""}))


@limit_test(2000, "too long or deep")
def test_path_bytes(bench, size):
    return install(bench, zipped(bench, {(("é" * 99 + "/") * 10).ljust(size - 990, "f"): ""}))


@limit_test(32 * MIB, "200 times")
def test_growth_of_a_zip(bench, size):
    files = {"zeros": bytes(size - len(MANIFEST))}
    return install(bench, zipped(bench, files, zipfile.ZIP_DEFLATED))


@limit_test(32 * MIB, "200 times")
def test_growth_of_a_tar(bench, size):
    # Its headers count: a block for each file, and one that holds the manifest.
    files = {"plugin.json": MANIFEST.encode(), "zeros": bytes(size - 3 * tarfile.BLOCKSIZE)}
    with tarfile.open(path := bench.folder / "p.tgz", "w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return install(bench, path)


@limit_test(MIB, "1 MiB")
def test_project_file_bytes(bench, size):
    return import_error(
        bench, bench.folder / ".mcp.json", padded(size, lambda x: server_table() | {"x": x})
    )


@limit_test(64 * MIB, "64 MiB")
def test_own_file_bytes(bench, size):
    # Many short strings, as in a real history.
    history = [{"display": "a prompt", "pasted": {}}] * (size // 40)
    content = padded(size, lambda x: server_table() | {"history": history, "x": x})
    history.clear()
    return import_error(bench, bench.home / ".claude.json", content)


@limit_test(200, "200")
def test_servers_of_a_file(bench, size):
    return import_error(bench, bench.folder / ".mcp.json", server_table(size))


@limit_test(128 * KIB, "128 KiB")
def test_entry_bytes(bench, size):
    words = ["x" * (size - len('["s0",{"command":"cat","args":[""]}]'))]
    return import_error(bench, bench.folder / ".mcp.json", server_table(args=words))


@limit_test(256, "256")
def test_words_of_an_entry(bench, size):
    return import_error(bench, bench.folder / ".mcp.json", server_table(args=["x"] * (size - 1)))


@limit_test(40, "40")
def test_added_name(bench, size):
    return refusal(bench.manage("add", "x" * size, "--yes", "--", "cat"))


@limit_test(MIB, "too much text")
def test_text_that_references_add(bench, size):
    os.environ |= {"PART": "x " * (8 * KIB), "REST": ("x " * MIB)[: size - 63 * 16 * KIB]}
    servers = (
        server_table(64, args=["${PART}"])["mcpServers"]
        | server_table(args=["${REST}"])["mcpServers"]
    )
    os.chdir(bench.folder)
    write(bench.home / ".claude.json", json.dumps({"mcpServers": servers}))
    done = bench.manage("import", "claude-code", "--dry-run")
    assert "This entry replaces" in done.stdout, done.stderr
    return "".join(line for line in (done.stdout + done.stderr).splitlines() if "too much" in line)


# A rule takes more than one comparison with each server.
@limit_test(30_000, "too many", past=100_200)
def test_comparisons_of_rules_with_servers(bench, size):
    rules = [f"mcp__other__{n}" for n in range(size // 200)]
    write(bench.folder / ".claude/settings.json", json.dumps({"permissions": {"deny": rules}}))
    return import_error(bench, bench.folder / ".mcp.json", server_table(200))


@limit_test(32, "cut to 32")
def test_name_of_a_new_plugin(bench, size):
    name = json.loads(bench.manage("init", bench.folder / ("x" * size), "--json").stdout)["name"]
    return None if len(name) == size else f"cut to {len(name)}"


@limit_test(255, "too long or deep")
def test_bytes_of_a_step(bench, size):
    return install(bench, zipped(bench, {"x" * size: ""}))
