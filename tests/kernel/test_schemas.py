"""A bad schema is repaired or left out, so that no client refuses the other tools for it."""

import json
import subprocess
from pathlib import Path

import pytest
from msgspec import Raw

from supervisor.kernel import TOOLS, Mask
from supervisor.kernel.client import schemas
from supervisor.kernel.client.catalogue import ServerCatalogue
from tests.support.workbench import need

NODE_MODULES = Path(__file__).parents[1] / "published/node_modules"
DEFINITIONS = {"A": {"type": "string"}, "a/b c": {"type": "null"}, "Loop": {"$ref": "#/$defs/A"}}
SOUND = [
    {"$ref": "#/$defs/A"},
    {"$ref": "#/$defs/a~1b%20c"},
    {"type": "array", "items": {"$ref": "#"}},
    {"const": {"$ref": "#/data"}, "default": {"type": "no keyword"}},
    {"properties": {"$ref": {"type": "string"}, "id": {}, "type": {}}},
    {"type": "string", "nullable": True, "pattern": r"^(?!\.)[A-Za-z0-9_'+\-\.]*@(a|b){2,}$"},
]
INVALID = [
    {"$ref": "#/$defs/Gone"},
    {"$ref": "other.json"},
    {"$ref": "#/properties/a"},
    {"type": "any"},
    {"required": True},
    {"exclusiveMinimum": True},
    {"enum": []},
]
BEYOND_AJV = [
    {"nullable": True},
    {"id": "a"},
    {"anyOf": [{"$id": "x", "type": "null"}, {"$id": "x"}]},
    {"patternProperties": {"(": {"type": "null"}}},
    *({"pattern": each} for each in (r"a\Z", "(?i)a", r"a\-b", r"[\w-.]", "[z-a]", "a**", "a{")),
]


def around(part):
    return {"type": "object", "properties": {"a": part}, "$defs": DEFINITIONS}


def published(**schemas):
    catalogue = ServerCatalogue("p", "s", "")
    catalogue.add(TOOLS, Raw(json.dumps({"name": "t", **schemas})), Mask({}))
    tool, _ = catalogue.tools["t"]
    return tool.definition, catalogue.problems


@pytest.mark.parametrize("part", SOUND)
def test_a_sound_schema_is_left_alone(part):
    schemas = {"inputSchema": around(part), "outputSchema": around(part)}
    assert published(**schemas) == ({"name": "t", **schemas}, [])


@pytest.mark.parametrize("part", INVALID + BEYOND_AJV)
def test_an_input_schema_loses_the_bad_keyword_and_an_output_schema_goes(part):
    definition, [problem] = published(inputSchema=around(part), outputSchema=around(part))
    assert definition == {"name": "t", "inputSchema": around({} if part in INVALID else part)}
    assert "outputSchema is left out" in problem


def test_two_tools_cannot_share_an_id():
    definition, _ = published(outputSchema={"$id": "result", "type": "object"})
    assert definition["outputSchema"] == {"type": "object"}


def test_ajv_refuses_exactly_those_schemas():
    need((NODE_MODULES / "ajv").exists(), "the published Node servers are not installed")
    script = """
        const ajv = new (require('ajv'))({strict: false, validateSchema: false});
        const compiles = schema => { try { return !!ajv.compile(schema) } catch { return false } };
        console.log(JSON.stringify(JSON.parse(process.argv[1]).filter(compiles)));
    """
    schemas = json.dumps(list(map(around, SOUND + INVALID + BEYOND_AJV)))
    output = subprocess.check_output(["node", "-e", script, schemas], cwd=NODE_MODULES.parent)
    assert json.loads(output) == list(map(around, SOUND))


def test_a_reference_that_many_lead_to_is_not_followed_for_each(monkeypatch):
    followed, resolve = [], schemas._resolve
    monkeypatch.setattr(schemas, "_resolve", lambda r, to: followed.append(to) or resolve(r, to))
    many = [{"$ref": "#/$defs/a"} for _ in range(50)]
    schema = {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {}}, "allOf": many}
    assert (schemas.repair_input_schema(schema), followed.count("#/$defs/b") < 5) == (None, True)
