"""Check a value against a JSON Schema, as a function or as a worker program.

The program reads `[schema, value]` from each line, and answers with a JSON string on a line. It
imports nothing of plugsup's, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from typing import Any

MEMORY_BYTES = 1024 * 1024 * 1024


def first_error(schema: Any, value: Any) -> str:
    """The first way in which the value breaks the schema, or "" if it fits.

    A schema that is itself broken, whatever that makes jsonschema raise, lets every value pass:
    its tool must then judge the arguments.
    """
    import jsonschema  # type: ignore[import-untyped]
    import referencing.jsonschema

    # A reference to another document is never fetched, and allows any value.
    anything = referencing.jsonschema.DRAFT202012.create_resource(True)
    registry: Any = referencing.Registry(retrieve=lambda uri: anything)  # type: ignore[call-arg]
    try:
        validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        first = next(validator(schema, registry=registry).iter_errors(value), None)
        if first is None:
            return ""
        error = jsonschema.exceptions.best_match([first])
    except Exception:
        return ""
    # The middle is cut: a message begins with the value, and ends with what is wrong with it.
    text = error.message
    text = text if len(text) <= 400 else f"{text[:100]} ... {text[-300:]}"
    return f"{error.json_path[:200]}: {text}"


def main(seconds: float) -> None:
    first_error({}, None)  # Imports jsonschema before the limits apply.
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        # After this much CPU time, SIGPROF ends the process, even in the middle of a regex.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(first_error(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
