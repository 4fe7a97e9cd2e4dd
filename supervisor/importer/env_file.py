"""The variables in a server's `envFile`."""

import io
import os
import re

from dotenv.parser import parse_stream

from supervisor.bundle.limits import WorkBudget
from supervisor.importer import documents
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.values import CannotImportError, charge_text
from supervisor.launch.containment import is_within

# A NUL could forge a hole, and dotenv takes quadratic time over a run of blanks.
MAX_BLANKS = 200
_UNSAFE = re.compile(rf"\0|(?<![^\S\r\n])[^\S\r\n]{{{MAX_BLANKS + 1}}}")


def read_env_file(path: str, source: ConfigLocation, budget: WorkBudget) -> dict[str, str]:
    if "\0" in path:
        raise CannotImportError("its envFile is named by a secret")
    folder = source.project or os.path.dirname(source.file)
    path = os.path.realpath(os.path.join(folder, os.path.expanduser(path)))
    if source.foreign and not is_within(path, folder):
        raise CannotImportError("its envFile lies outside the project")
    if _UNSAFE.search(text := charge_text(documents.read(path).text, budget)):
        raise CannotImportError(f"{path} holds a NUL, or over {MAX_BLANKS} blanks in a row")
    variables = {}
    # Not dotenv_values, which passes over a line that it cannot read.
    for key, value, (written, line), is_wrong in parse_stream(io.StringIO(text, newline=None)):
        if key and value is not None:
            variables[key] = value
        elif key or is_wrong:
            line += written.removesuffix(written.lstrip()).count("\n")
            raise CannotImportError(f"line {line} of {path} is not NAME=VALUE")
    return variables
