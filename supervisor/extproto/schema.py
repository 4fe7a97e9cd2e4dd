"""Generate the protocol's JSON Schema. `python -m supervisor.extproto.schema` prints it."""

import json
from typing import Any

import msgspec

from supervisor.extproto import methods


def schema() -> dict[str, Any]:
    from_host = methods.INITIALIZE, methods.BEGIN_RUN, methods.END_RUN, *methods.POINTS.values()
    senders: dict[Any, str] = dict.fromkeys(from_host, "host")
    senders |= dict.fromkeys((methods.HAND_OVER_STATE, *methods.SERVICES.values()), "extension")
    types = [cls for method in senders for cls in (method.params_type, method.result_type)]
    references, definitions = msgspec.json.schema_components(
        types, schema_hook=lambda _: {"description": "Any JSON."}
    )
    reference_to = dict(zip(types, references, strict=True))
    described = {}
    for method, sender in senders.items():
        params = reference_to[method.params_type]
        described[method.name] = {"sender": sender, "powers": list(method.powers), "params": params}
        if not method.is_notification:
            described[method.name]["result"] = reference_to[method.result_type]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"plugsup extension protocol {methods.PROTOCOL_VERSION}",
        "description": (
            "The messages of plugsup's extension protocol. `methods` names the parameters and the "
            "result of each. All parameters but those of initialize also have `run`, a string. "
            "tools/list and tools/call are MCP's."
        ),
        "methods": described,
        "$defs": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
