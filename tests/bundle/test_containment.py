"""No path or symlink leads the loader out of a plugin's folder."""

import os

import pytest

from supervisor.bundle import DiskFileSystem, MemoryFileSystem, load_agent_plugin
from supervisor.bundle.filesystem import FileKind

ESCAPES = "path-escapes-plugin-root"
WRONG_KIND = "component-location-wrong-kind"

# A location, then the diagnostic when what it resolves to is unusable.
UNUSABLE = {
    "plugin.json": ("5.1", "manifest-unreadable", "plugin.json"),
    "mcp.json": ("6.2", WRONG_KIND, "mcp.json"),
    "skills": ("6.2", WRONG_KIND, "skills"),
    "skills/a/SKILL.md": ("7.1", "skill-invalid", "skills/a/SKILL.md"),
    "flows": ("flows", WRONG_KIND, "flows"),
    "flows/a.flow.json": ("flows", "flow-unreadable", "flows/a.flow.json"),
}


def complete_plugin(builder, under=""):
    files = {
        "plugin.json": builder.manifest(),
        "mcp.json": builder.mcp(a={"type": "stdio", "command": "a"}),
        "skills/a/SKILL.md": builder.skill("a"),
        "flows/a.flow.json": builder.flow(),
    }
    return {under + path: content for path, content in files.items()}


def counts(plugin):
    return len(plugin.servers), len(plugin.skills.list()), len(plugin.flows)


def load_with_link(builder, path, copy, links=None):
    """A whole plugin in which `path` is a link to the same path under `copy`."""
    files = {
        name: text for name, text in complete_plugin(builder).items() if not name.startswith(path)
    }
    copies = {**complete_plugin(builder, "copy/"), **complete_plugin(builder, "../my plugïn-2/")}
    target = "../" * path.count("/") * (not copy.startswith("{root}")) + f"{copy}/{path}"
    return builder.load(files | copies, {path: target, **(links or {})})


@pytest.mark.parametrize(
    ("path", "section", "origin", "left"),
    [
        ("plugin.json", "4.1", "plugin.json", None),
        ("mcp.json", "4.1", "mcp.json", (0, 1, 1)),
        ("skills", "4.1", "skills", (1, 0, 1)),
        ("skills/a", "4.1", "skills/a/SKILL.md", (1, 0, 1)),
        ("skills/a/SKILL.md", "4.1", "skills/a/SKILL.md", (1, 0, 1)),
        ("flows", "flows", "flows", (1, 1, 0)),
        ("flows/a.flow.json", "flows", "flows/a.flow.json", (1, 1, 0)),
    ],
)
def test_a_link_loads_inside_and_costs_only_its_component_outside(
    builder, path, section, origin, left
):
    inside = load_with_link(builder, path, "copy")
    assert (counts(inside), inside.diagnostics) == ((1, 1, 1), ())
    outside = load_with_link(builder, path, "../my plugïn-2")
    assert builder.problems(outside) == [(section, ESCAPES, origin)]
    assert (counts(outside) if outside.ok else None) == left


@pytest.mark.parametrize(
    ("copy", "links", "escapes"),
    [
        ("{root}/copy", {}, False),
        ("{root}-2", {}, True),
        ("../my plugïn/copy", {}, False),
        ("hop", {"hop": "copy"}, False),
        ("hop", {"hop": "../my plugïn-2"}, True),
        ("hop/..", {"hop": "copy/skills"}, False),
        ("hop/..", {"hop": "../my plugïn-2/skills"}, True),
        ("../nothing", {}, True),
    ],
)
def test_only_where_a_path_ends_up_counts(builder, copy, links, escapes):
    plugin = load_with_link(builder, "mcp.json", copy, links)
    assert builder.problems(plugin) == [("4.1", ESCAPES, "mcp.json")] * escapes
    assert len(plugin.servers) == (not escapes)


@pytest.mark.parametrize("path", UNUSABLE)
def test_loops_dangling_links_and_wrong_kinds_are_reported(builder, path):
    other_kind = {path: None, f"{path}/x": ""} if "." in path else {path: ""}
    assert builder.problems(builder.load(other_kind)) == [UNUSABLE[path]]
    assert builder.problems(builder.load(links={path: "nothing"})) == [UNUSABLE[path]]
    loop = builder.load(links={path: os.path.basename(path)})
    assert builder.problems(loop) == [UNUSABLE[path]]
    assert "loop" in loop.diagnostics[0].message


@pytest.mark.parametrize("path", UNUSABLE)
def test_a_fifo_is_reported_without_waiting_for_a_writer(disk, path):
    fs, root = disk.build({path: None})
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(root / path)
    assert disk.problems(load_agent_plugin(fs, root)) == [UNUSABLE[path]]


@pytest.mark.parametrize(
    ("path", "rule"),
    [
        ("plugin.json", "manifest-unreadable"),
        ("mcp.json", "mcp-config-invalid"),
        ("skills/a/SKILL.md", "skill-invalid"),
        ("flows/a.flow.json", "flow-unreadable"),
    ],
)
def test_a_huge_file_is_refused_unread(disk, path, rule):
    fs, root = disk.build(complete_plugin(disk))
    with open(root / path, "ab") as file:
        file.write(b" " * (2**20 - file.tell()))
    assert load_agent_plugin(fs, root).diagnostics == ()
    os.truncate(root / path, 2**36)
    [diagnostic] = load_agent_plugin(fs, root).diagnostics
    assert (diagnostic.rule, diagnostic.origin) == (rule, path)
    assert "1,048,576 bytes" in diagnostic.message


def test_a_crowded_folder_is_refused_whole(builder):
    files = complete_plugin(builder) | {"skills/x": "", "flows/x": ""}
    assert counts(builder.load(files, folder_entries=2)) == (1, 1, 1)
    plugin = builder.load(files, folder_entries=1)
    assert counts(plugin) == (1, 0, 0)
    assert [d.rule for d in plugin.diagnostics] == ["limit-exceeded"] * 2


class RacingFileSystem:
    """The disk, with a change made between the check of a skill's path and its read."""

    def __init__(self, change):
        self.change = change

    def __getattr__(self, name):
        return getattr(DiskFileSystem(), name)

    def read(self, root, parts, count):
        if parts[-1] == "SKILL.md":
            self.change()
        return DiskFileSystem().read(root, parts, count)


@pytest.mark.parametrize("path", ["skills", "skills/a", "skills/a/SKILL.md"])
@pytest.mark.parametrize("swap", [os.rename, os.symlink, lambda _, path: os.mkfifo(path)])
def test_a_link_or_fifo_swapped_in_after_the_check_is_not_read(disk, path, swap):
    _, root = disk.build(complete_plugin(disk) | complete_plugin(disk, "../outside/"))

    def change():
        (root / path).rename(root / "old")
        swap(root.parent / "outside" / path, root / path)

    plugin = load_agent_plugin(RacingFileSystem(change), root)
    really_inside = swap is os.rename
    assert len(plugin.skills.list()) == really_inside
    assert [d.rule for d in plugin.diagnostics] == ["skill-invalid"] * (not really_inside)


def test_the_root_is_made_absolute_and_resolved(builder):
    fs, root = builder.build(links={"../alias": "my plugïn"})
    assert load_agent_plugin(fs, f"{root.parent}/alias/").root == str(root)


def test_a_relative_root_starts_at_the_working_folder(disk, monkeypatch):
    fs, root = disk.build()
    monkeypatch.chdir(root)
    assert load_agent_plugin(fs, ".").root == str(root)
    in_memory = MemoryFileSystem({"p/plugin.json": (root / "plugin.json").read_text()})
    assert load_agent_plugin(in_memory, "p").root == "/p"
    assert in_memory.kind("/p") is FileKind.FOLDER


@pytest.mark.parametrize("tail", ["gone", "plugin.json", "a\0b", "\ud800", "x" * 5000, "loop"])
def test_a_root_that_is_no_folder_is_a_rejection(builder, tail):
    fs, root = builder.build(links={"loop": "loop"})
    assert load_agent_plugin(fs, root / tail).section == "5.1"


@pytest.mark.parametrize(
    ("error", "detail", "is_bug"),
    [
        (PermissionError(13, "Permission denied"), "Permission denied", False),
        (KeyError("a"), "KeyError", True),
    ],
)
def test_a_failing_file_system_gives_a_diagnostic(disk, caplog, error, detail, is_bug):
    def fail():
        raise error

    _, root = disk.build(complete_plugin(disk))
    [diagnostic] = load_agent_plugin(RacingFileSystem(fail), root).diagnostics
    assert detail in diagnostic.message
    assert ("in fail" in caplog.text) == is_bug


def test_loading_leaves_no_descriptor_open(disk):
    fs, root = disk.build(complete_plugin(disk))
    before = os.listdir("/dev/fd")
    load_agent_plugin(fs, root).skills.list_resources("a")
    with pytest.raises(FileNotFoundError):
        fs.read(str(root), ["skills", "gone"], 1)
    assert len(os.listdir("/dev/fd")) == len(before)
