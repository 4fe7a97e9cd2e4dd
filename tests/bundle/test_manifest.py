"""The rules of plugin.json."""

import json

import pytest

from supervisor.bundle import Diagnostic, StdioServer
from supervisor.bundle.manifest import Author, Manifest


def test_a_full_manifest_keeps_every_field(builder):
    fields = {
        "version": "not semver",
        "description": "Café notes",
        "homepage": "not a URL",
        "repository": "r",
        "license": "mine",
        "extensions": {"org.other": {"extensions": 5}},
    }
    written = builder.manifest(author={"name": "Ada"}, keywords=["a", "b"], **fields)
    plugin = builder.load({"plugin.json": written})
    assert plugin.manifest == Manifest("demo", author=Author("Ada"), keywords=("a", "b"), **fields)
    assert (plugin.ok, plugin.name, plugin.diagnostics) == (True, "demo", ())
    assert plugin.skills.list() == plugin.servers == plugin.flows == plugin.extensions == ()


def test_a_rejection_repeats_itself_as_its_only_diagnostic(builder):
    rejection = builder.load({"plugin.json": None, "mcp.json": "{"})
    assert not rejection.ok
    assert rejection.diagnostics == (
        Diagnostic("5.1", "manifest-missing", "plugin.json", rejection.message),
    )


@pytest.mark.parametrize(
    ("fields", "section", "rule"),
    [
        ({"$schema": "https://example.org/v2.json"}, "5.2", "unsupported-schema-version"),
        ({"$schema": 1}, "5.2", "invalid-field-type"),
        ({"name": ["demo"]}, "5.2", "invalid-field-type"),
        ({"version": 1}, "5.2", "invalid-field-type"),
        ({"description": None}, "5.2", "invalid-field-type"),
        ({"keywords": ["a", 1]}, "5.2", "invalid-field-type"),
        ({"author": "Ada"}, "5.2", "invalid-field-type"),
        ({"author": {"url": 1}}, "5.2", "invalid-field-type"),
        ({"extensions": {"org.other": True}}, "5.2", "invalid-field-type"),
        ({"author": {"phone": "1"}}, "5.4", "author-unknown-field"),
        ({"name": ""}, "5.5", "name-charset"),
        ({"name": "a" * 65}, "5.5", "name-charset"),
        ({"name": "demo\n"}, "5.5", "name-charset"),
        ({"name": "a_b"}, "5.5", "name-charset"),
        ({"name": "demo."}, "5.5", "name-boundary"),
        ({"name": "-demo"}, "5.5", "name-boundary"),
        ({"name": "a..b"}, "5.5", "name-repetition"),
        ({"name": "a--b"}, "5.5", "name-repetition"),
    ],
)
def test_a_bad_field_rejects_the_plugin(memory, fields, section, rule):
    result = memory.load({"plugin.json": memory.manifest(**fields)})
    assert (result.ok, memory.problems(result)) == (False, [(section, rule, "plugin.json")])


@pytest.mark.parametrize("name", ["a", "7", "a" * 64, "a.-b"])
def test_names_at_the_edge_of_the_rules_load(memory, name):
    assert memory.load({"plugin.json": memory.manifest(name=name)}).name == name


@pytest.mark.parametrize("field", ["$schema", "name"])
def test_a_missing_required_field_is_named(memory, field):
    written = memory.manifest()
    del written[field]
    result = memory.load({"plugin.json": written})
    assert (result.section, result.rule) == ("5.3", "required-field-missing")
    assert field in result.message


@pytest.mark.parametrize(
    ("content", "rule", "cause"),
    [
        ("[]", "manifest-not-an-object", 'one object; write {"$schema": ..., "name": ...}'),
        ("", "invalid-json", "line 1"),
        ('{\n"a": 1,\n}', "invalid-json", "not valid JSON"),
        ('{"a": NaN}', "invalid-json", "NaN"),
        ('{"a": 1e999}', "invalid-json", "too large"),
        pytest.param("9" * 500_000, "invalid-json", "too large", id="huge integer"),
        pytest.param("[" * 500_000, "invalid-json", "200 levels", id="deep"),
        (b'\n"caf\xe9"', "invalid-json", "not UTF-8 (line 2)"),
        ("{}".encode("utf-16"), "invalid-json", "not UTF-8"),
    ],
)
def test_unusable_json_is_rejected_with_its_cause(builder, content, rule, cause):
    result = builder.load({"plugin.json": content})
    assert (result.section, result.rule) == ("5.2", rule)
    assert cause in result.message


def test_nesting_is_allowed_up_to_the_limit(memory):
    def nested(levels):
        inner = json.loads("[" * (levels - 3) + "]" * (levels - 3))
        return memory.load({"plugin.json": memory.manifest(extensions={"a.b": {"c": inner}})})

    assert nested(200).ok
    assert nested(201).rule == "invalid-json"


def test_a_bom_and_crlf_change_nothing(builder):
    text = json.dumps(builder.manifest(description="é"), indent=1, ensure_ascii=False)
    plugin = builder.load({"plugin.json": "\ufeff" + text.replace("\n", "\r\n")})
    assert (plugin.manifest, plugin.diagnostics) == (Manifest("demo", description="é"), ())


def test_a_lone_surrogate_in_metadata_is_replaced(memory):
    plugin = memory.load({"plugin.json": memory.manifest(description="a\ud800")})
    assert plugin.manifest.description == "a\ufffd"


def test_unknown_fields_and_a_non_object_extensions_only_warn(builder):
    plugin = builder.load({"plugin.json": builder.manifest(hooks=1, mcpServers={}, extensions=[])})
    assert plugin.manifest == Manifest("demo")
    assert builder.problems(plugin) == [
        ("8.1", "extensions-not-an-object", "plugin.json"),
        *[("5.2", "unknown-top-level-field", "plugin.json")] * 2,
    ]


def with_extensions(builder, entries, **limits):
    ours = {"dev.plugsup": {"extensions": entries, "later": "not ours to judge"}}
    return builder.load({"plugin.json": builder.manifest(extensions=ours)}, **limits)


@pytest.mark.parametrize(
    ("entry", "section", "rule"),
    [
        ("./run", "8.1", "extension-entry-invalid"),
        ({"command": "run", "type": "stdio"}, "8.1", "extension-entry-invalid"),
        ({"command": "./../run"}, "4.1", "path-escapes-plugin-root"),
        ({"command": "run", "env": {"PLUGIN_DATA": "x"}}, "9.2", "env-reserved-name"),
    ],
)
def test_a_bad_extension_is_skipped_alone(builder, entry, section, rule):
    plugin = with_extensions(builder, {"bad": entry, "good": {"command": "./run", "args": ["-v"]}})
    assert plugin.extensions == (StdioServer("good", "./run", ("-v",)),)
    assert builder.problems(plugin) == [(section, rule, "plugin.json")]


def test_extensions_must_be_a_bounded_table(memory):
    listed = with_extensions(memory, [{"command": "run"}])
    assert memory.problems(listed) == [("8.1", "extension-entry-invalid", "plugin.json")]
    many = with_extensions(memory, {name: {"command": "run"} for name in "ba"}, extensions=1)
    assert many.extensions == (StdioServer("a", "run"),)
    assert memory.problems(many) == [("8.1", "limit-exceeded", "plugin.json")]


@pytest.mark.parametrize(
    ("permissions", "error"),
    [
        ({"read": ["~/docs", "${WORKSPACE}"], "hosts": ["*"]}, None),
        ("all", "make it an object"),
        ({"sandbox": "none"}, 'remove "sandbox"'),
        ({"hosts": "*"}, "a list"),
        ({"hosts": ["a"] * 33}, "at most 32"),
        ({"secrets": ["A\x1b[2K"]}, "printable"),
        ({"read": ["~/docs/../.ssh"]}, 'no ".."'),
        ({"write": ["cache"]}, "begin"),
    ],
)
def test_a_manifests_requests_are_read_whole_or_not_at_all(memory, permissions, error):
    ours = {"dev.plugsup": {"permissions": permissions}}
    plugin = memory.load({"plugin.json": memory.manifest(extensions=ours)})
    assert [error in each.message for each in plugin.diagnostics] == [True] * bool(error)
    assert len(list(plugin.permissions)) == (0 if error else 3)
