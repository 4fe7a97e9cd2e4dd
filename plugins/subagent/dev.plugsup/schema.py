"""A small subset of JSON Schema. It has no `pattern` or `$ref`, since a model writes the schema."""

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


def vet(schema, where="output_schema"):
    """Refuses a schema that no answer could be checked against, before a child is paid for."""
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
        vet(schema.get(keyword, True), f"{where}.{keyword}")
    for each in schema.get("anyOf", ()):
        vet(each, f"{where}.anyOf")
    for name, each in schema.get("properties", {}).items():
        vet(each, f"{where}.properties.{name[:80]}")


def types_of(schema):
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types


def check(answer, schema):
    """The answer without any code fence, and its first fault or None."""
    text = answer.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2][:-3].strip()
    try:
        return text, next(faults(json.loads(text, parse_constant=refuse), schema, "$"), None)
    except (ValueError, RecursionError):
        return text, "it is not JSON"


def refuse(constant):
    raise ValueError(constant)


def faults(value, schema, where):
    if isinstance(schema, bool):
        yield from () if schema else [f"{where} is not allowed"]
        return
    if type(value) is float and value.is_integer():
        value = int(value)
    if (types := types_of(schema)) and not any(type(value) in TYPES[name] for name in types):
        yield f"{where} must be of type {' or '.join(types)}"
    for choices in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
        # In Python, true equals 1.
        if choices is not None and not any(
            value == each and isinstance(value, bool) == isinstance(each, bool) for each in choices
        ):
            yield f"{where} must be one of {json.dumps(choices, ensure_ascii=False)[:200]}"
    if "anyOf" in schema and all(any(faults(value, each, where)) for each in schema["anyOf"]):
        yield f"{where} fits none of anyOf"
    if type(value) in BOUNDS:
        least, most = BOUNDS[type(value)]
        size = len(value) if isinstance(value, (str, list)) else value
        if size < schema.get(least, size):
            yield f"{where} breaks {least} {schema[least]}"
        if size > schema.get(most, size):
            yield f"{where} breaks {most} {schema[most]}"
    if isinstance(value, list):
        for at, item in enumerate(value):
            yield from faults(item, schema.get("items", True), f"{where}[{at}]")
    if isinstance(value, dict):
        for name in schema.get("required", ()):
            if name not in value:
                yield f"{where}.{name[:80]} is missing"
        for name, member in value.items():
            own = schema.get("properties", {}).get(name, schema.get("additionalProperties", True))
            yield from faults(member, own, f"{where}.{name[:80]}")
