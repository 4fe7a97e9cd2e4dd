"""The protocol's JSON Schema. `python -m supervisor.extproto.schema` prints it."""

import json
from typing import Any

import msgspec

from supervisor.extproto import methods as table
from supervisor.extproto.methods import POINTS, PROTOCOL_VERSION, SERVICES

DESCRIPTION = (
    "The messages of plugsup's extension protocol. `methods` names the parameters and the result "
    "of each. All parameters but those of initialize also have `run`, a string. tools/list and "
    "tools/call are MCP's."
)


def schema() -> dict[str, Any]:
    hosts = table.INITIALIZE, table.BEGIN_RUN, table.END_RUN, *POINTS.values()
    senders: dict[Any, str] = dict.fromkeys(hosts, "host")
    senders |= dict.fromkeys((table.HAND_OVER_STATE, *SERVICES.values()), "extension")
    kinds = list(
        dict.fromkeys(kind for each in senders for kind in (each.params_type, each.result_type))
    )
    references, definitions = msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"description": "Any JSON."}
    )
    named = dict(zip(kinds, references, strict=True))
    methods = {
        method.name: {
            "sender": sender,
            "powers": list(method.powers),
            "params": named[method.params_type],
            **({} if method.is_notification else {"result": named[method.result_type]}),
        }
        for method, sender in senders.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"plugsup extension protocol {PROTOCOL_VERSION}",
        "description": DESCRIPTION,
        "methods": methods,
        "$defs": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
