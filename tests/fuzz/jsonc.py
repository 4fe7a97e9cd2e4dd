"""Fuzz the reading of a client's config with comments, and the replacing of its servers."""

import json
from contextlib import suppress

from supervisor.importer import jsonc

SEEDS = [
    b'{"mcpServers": {"a": {"command": "x // y"}, "b": {"args": [1, "/*"]}}, "z": "\\",]"}',
    b'// top\r\n{\r\n  "mcpServers": { /* in */\r\n    "a": {"k": [1,],}, // one\r\n'
    b'    "b" /* , */ : 2 /* } */ ,\r\n  },\r\n}\r\n',
    b'{\n"x": 0,\n"mcpServers": {\n\t"b": null\n\t, "a": 1 // last\n\t}\n}',
]
WORDS = ["/*", "*/", "//", "/**/", '"a":1,', ',"b":{}', '"\\u0061"', ",}", "\\\\"]


def check(data):
    text = data.decode(errors="replace")
    try:
        plain = json.dumps(json.loads(text))
    except (ValueError, RecursionError):
        plain = None
    try:
        value = jsonc.loads(text)
    except (ValueError, RecursionError):
        assert plain is None
        return False
    assert plain in (None, json.dumps(value))
    servers = value.get("mcpServers") if isinstance(value, dict) else None
    for gone in ({"a"}, {"b"}, {"a", "b"}) if isinstance(servers, dict) else ():
        if gone <= servers.keys():
            kept = {key: entry for key, entry in servers.items() if key not in gone}
            with suppress(RecursionError):
                edited = jsonc.loads(jsonc.replace(text, ["mcpServers"], gone, {"new": [1]}))
                wanted = value | {"mcpServers": {"new": [1], **kept}}
                assert json.dumps(edited, sort_keys=True) == json.dumps(wanted, sort_keys=True)
    return True
