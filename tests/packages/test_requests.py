"""Which npx and uvx commands are understood, and what they ask for."""

import shlex

import pytest

from supervisor.bundle import StdioServer
from supervisor.packages import describe_preparation
from supervisor.packages.commands import read_command


def server(line):
    command, *args = shlex.split(line)
    return StdioServer("s", command, tuple(args))


UNDERSTOOD = {
    "npx -y @a/b@latest --registry x": (["@a/b@latest"], "", ["--registry", "x"]),
    "npx --prefix ${PLUGIN_DATA} 'a@>=1.1 <2' -- b": (["a@>=1.1 <2"], "", ["--", "b"]),
    "npx -p a@npm:@b/c@1.2 --package=d run ''": (["a@npm:@b/c@1.2", "d"], "run", [""]),
    "npm exec --yes -- a --port 1": (["a"], "", ["--port", "1"]),
    "npm x a -- --port": (["a"], "", ["--port"]),
    "uvx a@1.2 --from b": (["a==1.2"], "a", ["--from", "b"]),
    "uvx -q 'a[x,y]@latest'": (["a[x,y]"], "a", []),
    "uvx --with 'b>=1,<2,c[x,y]' 'a~=1.0'": (["a~=1.0", "b>=1,<2", "c[x,y]"], "a", []),
    "uv tool run --python 3.12 --from=a==1 run x": (["a==1"], "run", ["x"]),
    "uvx -w a python -m a": (["a"], "python", ["-m", "a"]),
}


@pytest.mark.parametrize("line", UNDERSTOOD)
def test_packages_program_and_the_servers_own_arguments_are_told_apart(line):
    request = read_command(server(line))
    own = list(server(line).args[request.consumed :])
    assert (list(request.packages), request.program, own) == UNDERSTOOD[line]


def test_nothing_but_names_and_versions_is_understood():
    npm = ["--registry=x a", "--userconfig x a", "-c x", "-p", "-y", ".", "../a", "a/b", "a.tgz"]
    npm += ["a@file:b", "a@..", "a@b.tgz", "a@github:b/c", "git+ssh://x/a", "-p a ../b", "-- -a"]
    npm += ["a@npm:b@file:c", "'a\n'", "a@~/b", "é", "a" * 400]
    uv = ["--index x a", "--from . a", "--from 'a @ file:///b' a", "--with-requirements x a"]
    uv += ["--python /x a", "--python ./3 a", "a.whl", "'a.zip[x]'", "a@b.zip", "--with=-rx a"]
    uv += ["--env-file x a", "--from git+ssh://x/a a", "python x.py", "'a;\n-r b'", "--from a /b"]
    lines = [*(f"npx {e}" for e in npm), *(f"uvx {e}" for e in uv), "npm exec a --registry=x"]
    assert [
        line for line in lines if "can't be prepared" not in describe_preparation(server(line))
    ] == []


def test_other_commands_need_nothing_and_containers_are_named():
    assert [
        describe_preparation(server(line)) for line in ("./npx a", "npm start", "uv run a")
    ] == [None] * 3
    assert "can't be confined" in describe_preparation(server("podman run a"))
    assert describe_preparation(server("npx -y a@1")) == "fetches a@1 with npm"
