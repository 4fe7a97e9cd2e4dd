"""Check a child agent's answer against a small subset of JSON Schema.

The subset has no `pattern` or `$ref`, since a model writes the schema.
"""

import json

from plugsup import Refused

TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
BOUNDS = {
    int: ("minimum", "maximum"),
    float: ("minimum", "maximum"),
    str: ("minLength", "maxLength"),
    list: ("minItems", "maxItems"),
}
KEYWORDS = {
    "type": (str, list),
    "enum": (list,),
    "anyOf": (list,),
    "required": (list,),
    "properties": (dict,),
    **{keyword: (int, float) for pair in BOUNDS.values() for keyword in pair},
}


def check_schema(schema, where="output_schema"):
    """Refuse a schema that no answer could be checked against, before a child agent is paid for."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise Refused(f"{where} is not a schema.")
    for keyword, types in KEYWORDS.items():
        if keyword in schema and type(schema[keyword]) not in types:
            raise Refused(f"{where}.{keyword} has the wrong type.")
    if not all(name in list(TYPES) for name in types_of(schema)):
        raise Refused(f"{where}.type must be among {', '.join(TYPES)}.")
    if not all(isinstance(name, str) for name in schema.get("required", ())):
        raise Refused(f"{where}.required must list names.")
    for keyword in ("items", "additionalProperties"):
        check_schema(schema.get(keyword, True), f"{where}.{keyword}")
    for subschema in schema.get("anyOf", ()):
        check_schema(subschema, f"{where}.anyOf")
    for name, subschema in schema.get("properties", {}).items():
        check_schema(subschema, f"{where}.properties.{name[:80]}")


def types_of(schema):
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types


def check_answer(answer, schema):
    """Return the answer without any code fence, and its first error or None."""
    text = answer.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2][:-3].strip()
    try:
        value = json.loads(text, parse_constant=reject_constant)
        return text, next(errors(value, schema, "$"), None)
    except (ValueError, RecursionError):
        return text, "it is not JSON"


def reject_constant(constant):
    raise ValueError(constant)


def is_equal(left, right):
    """Compare JSON values. In Python, but not in JSON, true equals 1."""
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def errors(value, schema, where):
    """Yield each way in which a value breaks the schema. `where` names the value."""
    if isinstance(schema, bool):
        if not schema:
            yield f"{where} is not allowed"
        return
    if type(value) is float and value.is_integer():
        value = int(value)
    if (types := types_of(schema)) and not any(type(value) in TYPES[name] for name in types):
        yield f"{where} must be of type {' or '.join(types)}"
    for choices in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
        if choices is not None and not any(is_equal(value, choice) for choice in choices):
            yield f"{where} must be one of {json.dumps(choices, ensure_ascii=False)[:200]}"
    if "anyOf" in schema and all(any(errors(value, option, where)) for option in schema["anyOf"]):
        yield f"{where} fits none of anyOf"
    if type(value) in BOUNDS:
        min_keyword, max_keyword = BOUNDS[type(value)]
        size = len(value) if isinstance(value, (str, list)) else value
        if size < schema.get(min_keyword, size):
            yield f"{where} breaks {min_keyword} {schema[min_keyword]}"
        if size > schema.get(max_keyword, size):
            yield f"{where} breaks {max_keyword} {schema[max_keyword]}"
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from errors(item, schema.get("items", True), f"{where}[{index}]")
    if isinstance(value, dict):
        for name in schema.get("required", ()):
            if name not in value:
                yield f"{where}.{name[:80]} is missing"
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        for name, member in value.items():
            yield from errors(member, properties.get(name, others), f"{where}.{name[:80]}")
