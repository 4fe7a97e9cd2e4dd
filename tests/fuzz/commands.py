"""Fuzz the parser of `npx` and `uvx` commands. An input is a JSON array. Nothing is run."""

import json
import re

from supervisor.bundle import StdioServer
from supervisor.packages.commands import UnpreparableError, read_command
from supervisor.packages.specs import npm_dependency, npm_git_source, python_git_source

SEEDS = [
    json.dumps(line.split()).encode()
    for line in [
        "npx -y @scope/server@^1.2 --port 1",
        "npx --package=a@npm:b@1 -p c prog x",
        "npm exec --yes -- a@latest --flag",
        "uvx --python 3.12 --with a>=1,<2,b[x,y] server@1.0 -v",
        "uv tool run --from a[x]==1;python_version<'4' -p pypy@3.10 prog",
        "uvx -w a python -m a",
        "uvx --from git+https://example.com/o/r@v1#subdirectory=s prog",
        "bunx --registry https://example.com/npm github:o/r#main",
    ]
]
WORDS = ["file:", "git+", "https://", ".tgz", ".whl", "./", "o/r", "--registry", "--", " @ ", "-e"]


def check(data):
    try:
        command, *args = json.loads(data)
        assert all(isinstance(word, str) for word in (command, *args))
    except (ValueError, TypeError, RecursionError, AssertionError):
        return False
    try:
        request = read_command(StdioServer("s", command, tuple(args)))
    except UnpreparableError:
        return False
    if request is None:
        return False
    assert 0 < request.consumed <= len(args)
    # Nothing that a package manager takes for an option, a path, a URL or a second line.
    for word in (*request.packages, request.program, request.python):
        assert word.isascii()
        assert word.isprintable()
        assert not word.startswith(("-", ".", "/", "~/"))
    for package in request.packages:
        read_source = npm_git_source if request.manager == "npm" else python_git_source
        if source := read_source(package):
            assert source.url.startswith(("https://", "http://"))
        elif request.manager == "npm":
            name, wanted = npm_dependency(package)
            assert re.fullmatch(r"(@[^/.:][^/:]*/)?[^/.:][^/:]*", name)
            assert wanted.startswith("npm:") or not set(wanted) & set("/:\\")
        else:
            assert not set(package) & set("/:@\\#$")
    return True
