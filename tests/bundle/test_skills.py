"""The rules of SKILL.md, and reading skills on demand."""

import pytest
import yaml

from supervisor.bundle import frontmatter
from supervisor.bundle.skill_file import Skill

PATH = "skills/a/SKILL.md"


@pytest.fixture(params=["CBaseLoader", "BaseLoader"])
def either_parser(request, monkeypatch):
    """PyYAML may be installed with or without libyaml."""
    monkeypatch.setattr(frontmatter, "_LOADER", getattr(yaml, request.param, yaml.BaseLoader))


def names(plugin):
    return [skill.name for skill in plugin.skills.list()]


def test_only_direct_children_with_a_skill_file_are_skills(builder):
    plugin = builder.load(
        {
            "skills/b/SKILL.md": builder.skill("b"),
            PATH: builder.skill("a"),
            "skills/a/c/SKILL.md": builder.skill("c"),
            "skills/group/d/SKILL.md": builder.skill("d"),
            "skills/README.md": "",
        }
    )
    assert plugin.skills.list() == (Skill("a", "About a."), Skill("b", "About b."))
    assert plugin.diagnostics == ()


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("tools", ["Bash(git add:*) Read", "[ 'Bash(git add:*)', Read ]"])
def test_optional_and_unknown_fields_load_silently(memory, tools):
    more = (
        f"license: MIT\ncompatibility: Linux\nallowed-tools: {tools}\nhint: [x]\n"
        "metadata:\n  version: 1.10\n  one: &x {day: 2026-13-45, none: ~}\n  two: *x\n"
    )
    plugin = memory.load({PATH: memory.skill("a", more)})
    inner = {"day": "2026-13-45", "none": None}
    metadata = {"version": "1.10", "one": inner, "two": inner}
    expected = Skill("a", "About a.", "MIT", "Linux", ("Bash(git add:*)", "Read"), metadata)
    assert (plugin.skills.list(), plugin.diagnostics) == ((expected,), ())


@pytest.mark.parametrize("name", ["2048", "no", "a" * 64])
def test_a_name_is_taken_as_written(memory, name):
    assert names(memory.load({f"skills/{name}/SKILL.md": memory.skill(name)})) == [name]


def test_a_bom_and_crlf_change_nothing(builder):
    text = builder.skill("a", body="Café\n---\nmore\n")
    plugin = builder.load({PATH: "\ufeff" + text.replace("\n", "\r\n")})
    assert (plugin.skills.list(), plugin.diagnostics) == ((Skill("a", "About a."),), ())
    assert plugin.skills.load_body("a") == "Café\n---\nmore\n"


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", '"name: ..."'),
        ("- a", '"name: ..."'),
        ("name: a", 'no "description"'),
        ("name: a\ndescription: ' '", 'no "description"'),
        ("description: d", 'no "name"'),
        ("name: b\ndescription: d", "unlike its folder"),
        ("name: a\ndescription: [d]", "not text"),
        ("name: a\ndescription: Use when: planning", "line 3"),
        ("name: a\ndescription: 'open\nlicense: x", "line 3"),
        ("%TAG ! x\n--- {name: a, description: d}", "%TAG"),
        ("name: a\nname: a", "appears twice"),
        ("name: a\ndescription: {{d}}", "key is not text"),
        ("name: a\ndescription: !!python/name:os.name d", "tag"),
        ("name: a\ndescription: \x07", "character"),
        ('name: a\ndescription: "\\ud800"', "line 3"),
        ("name: a\ndescription: d\nx: &x [*x]", "alias"),
        ("name: a\ndescription: d\nmetadata: m", "metadata"),
        ("name: a\ndescription: d\nallowed-tools: {a: b}", "allowed-tools"),
        pytest.param("name: a\ndescription: " + "d" * 1025, "1,024", id="long description"),
        pytest.param("name: a\ndescription: d\ncompatibility: " + "c" * 501, "500", id="long note"),
        pytest.param("x: " + "[" * 201 + "]" * 201, "200 levels", id="deep"),
        pytest.param("x: " + "y" * 70_000, "size limit", id="large"),
    ],
)
def test_bad_frontmatter_skips_one_skill_and_names_the_cause(memory, lines, cause):
    plugin = memory.load({PATH: f"---\n{lines}\n---\n", "skills/b/SKILL.md": memory.skill("b")})
    assert (names(plugin), memory.problems(plugin)) == (["b"], [("7.1", "skill-invalid", PATH)])
    assert cause in plugin.diagnostics[0].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [("# Title", "no frontmatter"), ("---\nname: a\n", "never closes"), (b"---\n\xe9", "UTF-8")],
)
def test_a_file_without_readable_frontmatter_is_skipped(builder, content, cause):
    [diagnostic] = builder.load({PATH: content}).diagnostics
    assert diagnostic.rule == "skill-invalid"
    assert cause in diagnostic.message


@pytest.mark.parametrize("name", ["A", "-a", "a-", "a--b", "a_b", "é", "a" * 65])
def test_a_bad_name_is_skipped_even_if_its_folder_agrees(memory, name):
    plugin = memory.load({f"skills/{name}/SKILL.md": memory.skill(name)})
    assert memory.problems(plugin) == [("7.1", "skill-invalid", f"skills/{name}/SKILL.md")]


def test_a_description_is_measured_in_characters(memory):
    plugin = memory.load({PATH: f"---\nname: a\ndescription: {'é' * 1024}\n---"})
    assert plugin.skills.list() == (Skill("a", "é" * 1024),)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("form", ["[*k{0}, *k{0}]", "{{<<: [*k{0}, *k{0}]}}"])
def test_an_alias_bomb_is_refused_where_a_few_aliases_load(memory, form):
    def doubled(times):
        lines = "".join(f"k{n + 1}: &k{n + 1} {form.format(n)}\n" for n in range(times))
        return memory.load({PATH: memory.skill("a", "k0: &k0 {a: b}\n" + lines)})

    assert names(doubled(3)) == ["a"]
    [diagnostic] = doubled(80).diagnostics
    assert "aliases" in diagnostic.message


def test_an_alias_counts_towards_nesting(memory):
    files = {PATH: memory.skill("a", "x: &x [[a]]\ny: [*x]\n")}
    assert names(memory.load(files, nesting=4)) == ["a"]
    assert names(memory.load(files, nesting=3)) == []


def test_skills_past_the_limit_are_left_with_one_diagnostic(builder):
    files = {f"skills/{name}/SKILL.md": builder.skill(name) for name in "abcd"}
    assert builder.load(files, skills=4).diagnostics == ()
    plugin = builder.load(files, skills=2)
    assert (names(plugin), builder.problems(plugin)) == (
        ["a", "b"],
        [("7.1", "limit-exceeded", "skills")],
    )


def test_one_large_file_behind_many_links_is_not_read_for_ever(builder):
    files = {"one/SKILL.md": builder.skill("a", body="x" * 1000)}
    links = {f"skills/{name}": "../one" for name in "abcd"}
    assert [d.rule for d in builder.load(files, links).diagnostics] == ["skill-invalid"] * 3
    plugin = builder.load(files, links, all_skill_bytes=2000)
    assert (names(plugin), [d.rule for d in plugin.diagnostics]) == (["a"], ["limit-exceeded"])


def test_frontmatter_is_bounded_across_a_plugin(memory):
    files = {f"skills/{n}/SKILL.md": memory.skill(n, f"x: {'y' * 9000}\n") for n in "abcd"}
    assert names(memory.load(files)) == list("abcd")
    plugin = memory.load(files, all_frontmatter_size=20_000)
    assert names(plugin) == ["a", "b"]
    assert [d.rule for d in plugin.diagnostics] == ["limit-exceeded", "skill-invalid"]


def test_the_default_limits_leave_room_for_the_most_skills_allowed(memory):
    text = "---\nname: s{}\ndescription: " + "d" * 1024 + "\nmetadata: {{a: b, c: d}}\n---\n"
    plugin = memory.load({f"skills/s{n}/SKILL.md": text.format(n) for n in range(2000)})
    assert (len(names(plugin)), plugin.diagnostics) == (2000, ())


def test_resources_are_listed_and_read_relative_to_the_skill(builder):
    store = builder.load(
        {
            PATH: builder.skill("a"),
            "skills/a/é x/b.bin": b"\xff\r\n",
            "common/c.md": "c",
            "../o": "o",
        },
        {
            "skills/a/shared": "../../common",
            "skills/a/again": ".",
            "skills/a/up": "..",
            "skills/a/out": "../../../o",
            "skills/a/loop": "loop",
        },
    ).skills
    assert store.list_resources("a") == ("shared/c.md", "é x/b.bin")
    assert store.load_resource("a", "é x/b.bin") == b"\xff\r\n"
    assert store.load_resource("a", "shared/c.md") == b"c"
    assert store.load_resource("a", "out").rule == "path-escapes-plugin-root"


@pytest.mark.parametrize(
    ("path", "rule"),
    [
        ("../../plugin.json", "path-escapes-plugin-root"),
        ("/SKILL.md", "path-escapes-plugin-root"),
        *[(path, "resource-unreadable") for path in ["", "gone", "a\0", "\ud800", "SKILL.md/x"]],
    ],
)
def test_a_bad_resource_path_is_a_diagnostic(builder, path, rule):
    assert builder.load({PATH: builder.skill("a")}).skills.load_resource("a", path).rule == rule


def test_resources_are_bounded_in_size_and_number(builder):
    files = {PATH: builder.skill("a"), "skills/a/d/one": "12345", "skills/a/d/two": "123456"}
    store = builder.load(files, resource_bytes=5, folder_entries=4).skills
    assert store.load_resource("a", "d/one") == b"12345"
    assert store.load_resource("a", "d/two").rule == "resource-unreadable"
    assert store.list_resources("a") == ("d/one", "d/two")
    assert (
        "over 3 entries" in builder.load(files, folder_entries=3).skills.list_resources("a").message
    )


def test_links_that_multiply_paths_cannot_stall_a_listing(builder):
    links = {f"d{n}/{side}": f"../d{n + 1}" for n in range(18) for side in "lr"}
    links["skills/a/d"] = "../../d0"
    store = builder.load({PATH: builder.skill("a"), "d18/f": ""}, links, folder_entries=300).skills
    assert store.list_resources("a").rule == "resource-unreadable"


def test_only_listed_skills_can_be_read(builder):
    store = builder.load({PATH: builder.skill("other"), "skills/a/x": ""}).skills
    answers = [store.load_body("a"), store.list_resources(".."), store.load_resource("a", "x")]
    assert [answer.rule for answer in answers] == ["skill-not-found"] * 3


def test_a_body_is_read_and_contained_at_each_request(disk):
    copies = {"in.md": disk.skill("a", body="in"), "../out.md": disk.skill("a", body="out")}
    plugin = disk.load({PATH: disk.skill("a"), **copies})
    file = disk.folder / plugin.root / PATH
    file.unlink()
    assert plugin.skills.load_body("a").rule == "skill-invalid"
    file.symlink_to("../../in.md")
    assert plugin.skills.load_body("a") == "in"
    file.unlink()
    file.symlink_to("../../../out.md")
    assert plugin.skills.load_body("a").rule == "path-escapes-plugin-root"
