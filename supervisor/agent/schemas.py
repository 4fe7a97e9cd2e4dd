"""Check a value against a JSON Schema. As a program, it answers a line for each line.

It imports nothing of ours, so that the program starts quickly.
"""

import json
import resource
import signal
import sys
from typing import Any

MEMORY_BYTES = 1024 * 1024 * 1024


def first_error(schema: Any, value: Any) -> str:
    """Empty if the value fits. A schema that is itself wrong leaves the verdict to its tool."""
    import jsonschema  # type: ignore[import-untyped]
    import referencing.jsonschema

    # Whatever is not in the schema itself allows everything, and is never fetched.
    anything = referencing.jsonschema.DRAFT202012.create_resource(True)
    nowhere: Any = referencing.Registry(retrieve=lambda uri: anything)  # type: ignore[call-arg]
    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        found = next(kind(schema, registry=nowhere).iter_errors(value), None)
        error = found and jsonschema.exceptions.best_match([found])
    except Exception:
        return ""
    if not error:
        return ""
    # The value comes first in a message, and what is wrong with it last.
    text = error.message
    text = text if len(text) <= 400 else f"{text[:100]} ... {text[-300:]}"
    return f"{error.json_path[:200]}: {text}"


def main(seconds: float) -> None:
    first_error({}, None)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        # Of CPU time. The signal ends the process, whatever it is in the middle of.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(first_error(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
