"""Loading a whole plugin."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

texts = st.text(st.characters() | st.sampled_from("\0\ud800${}./"), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


def assert_fit_to_print(result):
    for diagnostic in result.diagnostics:
        assert (diagnostic.origin + diagnostic.message).isprintable()
        assert len(diagnostic.message) <= 603


def test_a_flood_of_diagnostics_is_cut_without_hiding_other_components(memory):
    manifest = memory.manifest(**{f"field{n}": 0 for n in range(10)})
    plugin = memory.load({"plugin.json": manifest, "mcp.json": "{"}, diagnostics=3)
    assert [d.rule for d in plugin.diagnostics] == [
        *["unknown-top-level-field"] * 3,
        "limit-exceeded",
        "mcp-config-invalid",
    ]
    assert plugin.diagnostics[3].message.startswith("7 more")


def test_a_long_name_with_escapes_is_shown_safely_with_its_remedy(memory):
    plugin = memory.load({"plugin.json": memory.manifest(**{"\x1b[2J" + "x" * 9999: 0})})
    assert_fit_to_print(plugin)
    assert "\\x1b[2J" in plugin.diagnostics[0].message
    assert "remove it" in plugin.diagnostics[0].message


def test_file_names_that_are_not_utf8_never_leave_the_loader(builder):
    if builder.medium == "disk" and sys.platform == "darwin":
        pytest.skip("APFS refuses such names")
    plugin = builder.load(
        {
            "skills/\udcff/SKILL.md": builder.skill("a"),
            "skills/b/SKILL.md": builder.skill("b"),
            "skills/b/\udcff": "",
            "flows/\udcff.flow.json": builder.flow(),
        }
    )
    assert builder.problems(plugin) == [("7.1", "skill-invalid", "skills/\\udcff/SKILL.md")]
    assert plugin.skills.list_resources("b") == ()
    assert plugin.flows[0].origin == "flows/\\udcff.flow.json"


@given(st.sampled_from(["$schema", "name", "author", "keywords", "extensions"]), json_values)
def test_no_manifest_value_raises(memory, field, value):
    assert_fit_to_print(memory.load({"plugin.json": memory.manifest() | {field: value}}))


@given(st.sampled_from(["type", "command", "args", "env", "cwd", "url", "headers"]), json_values)
def test_every_server_either_loads_or_is_reported(memory, field, value):
    config = memory.mcp(
        a={"type": "stdio", "command": "a", field: value},
        b={"type": "sse", "url": "https://example.org", field: value},
        c={"type": "sse", "url": f"https://{value}"},
    )
    plugin = memory.load({"mcp.json": config})
    assert_fit_to_print(plugin)
    assert plugin.declared_servers in (0, len(plugin.servers) + len(plugin.diagnostics))


@given(st.lists(st.sampled_from([*"[]{}:,-?|>'\"\\#%!\n\t\r a", "&a ", "*a", ": ", "...", "\x85"])))
def test_every_skill_either_loads_or_is_reported(memory, pieces):
    plugin = memory.load({"skills/a/SKILL.md": memory.skill("a", f"x: {''.join(pieces)}\n")})
    assert_fit_to_print(plugin)
    assert len(plugin.skills.list()) + len(plugin.diagnostics) == 1


@pytest.mark.parametrize("full", [False, True])
def test_yaml_and_the_flow_validator_are_imported_only_when_needed(disk, full):
    files = {"skills/a/SKILL.md": disk.skill("a"), "flows/a.flow.json": disk.flow()}
    _, root = disk.build(files if full else {})
    script = (
        "import sys, supervisor.bundle as b; b.load_agent_plugin(b.DiskFileSystem(), sys.argv[1]);"
        "print('yaml' in sys.modules, 'supervisor.bundle.flows' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, root], text=True)
    assert printed == f"{full} {full}\n"
