"""Which npx and uvx commands are understood, and what they ask for."""

import shlex

import pytest

from supervisor.bundle import StdioServer
from supervisor.durable import name_digest
from supervisor.packages import PublishedPackage, describe_preparation, published_package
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
    "bunx --bun a@1 x": (["a@1"], "", ["x"]),
    "npx --@b:registry=https://x/ @b/a x": (["@b/a"], "", ["x"]),
    "npx github:o/r#v1 x": (["github:o/r#v1"], "", ["x"]),
    "uvx --from git+https://x/r@v1 --refresh a b": (["git+https://x/r@v1"], "a", ["b"]),
    "uvx --prerelease=allow --exclude-newer 2025-01-01 -c f a b": (["a"], "a", ["b"]),
    "uvx -w a python -m a": (["a"], "python", ["-m", "a"]),
}


@pytest.mark.parametrize("line", UNDERSTOOD)
def test_packages_program_and_the_servers_own_arguments_are_told_apart(line):
    request = read_command(server(line))
    own = list(server(line).args[request.consumed :])
    assert (list(request.packages), request.program, own) == UNDERSTOOD[line]


def test_nothing_that_names_a_file_or_an_unknown_option_is_understood():
    npm = ["--registry=x a", "--userconfig x a", "-c x", "-p", "-y", ".", "../a", "a.tgz"]
    npm += ["a@file:b", "a@..", "a@b.tgz", "a@github:b/c", "git+ssh://x/a", "-p a ../b", "-- -a"]
    npm += ["-p a -p file:b c", "-p a@latest -p ./b c"]
    npm += [
        "a@npm:b@file:c",
        "'a\n'",
        "a@~/b",
        "é",
        "a" * 400,
        "git+file:///a",
        "a/b#--upload-pack=x",
    ]
    npm += ["--registry file:///a a", "'--registry=http://a/\nscript-shell=b' a"]
    uv = ["--index x a", "--from . a", "--from 'a @ file:///b' a", "--find-links /x a"]
    uv += ["--python /x a", "--python ./3 a", "a.whl", "'a.zip[x]'", "a@b.zip", "--with=-rx a"]
    uv += ["--env-file x a", "--from git+ssh://x/a a", "python x.py", "'a;\n-r b'", "--from a /b"]
    uv += ["--from git+ext::sh a", "--from 'git+https://x/a#subdirectory=../b' a"]
    uv += ["--config-file x a", "--keyring-provider subprocess a", "--resolution=--system a"]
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


def test_a_request_without_the_newer_options_keeps_the_key_that_stored_homes_have():
    expected = name_digest('["uv", ["a"], "a", "3.12"]')
    assert read_command(server("uvx --refresh -p 3.12 a@latest")).key == expected


def test_only_a_package_of_the_default_registry_counts_as_published():
    assert published_package(server("npx -y @a/b@latest x")) == PublishedPackage("npm", "@a/b")
    both = PublishedPackage("pypi", "a-b", ("mcp",))
    assert published_package(server("uvx --with 'mcp<2' A_b[x]")) == both
    lines = ["npx a@npm:b", "npx o/a", "npx --registry https://x a", "npx -p a node", "node a"]
    lines += ["uvx --from 'a @ git+https://x/a' a", "uvx --index https://x a", "uvx -c f a"]
    assert [line for line in lines if published_package(server(line))] == []
    for runner, names in {
        "npx": ["NPM_CONFIG_REGISTRY", "npm_config_@s:registry", "npm_config_userconfig"],
        "uvx": ["UV_INDEX", "UV_DEFAULT_INDEX", "PIP_INDEX_URL", "UV_FIND_LINKS", "UV_CONFIG_FILE"],
    }.items():
        for name in names:
            assert not published_package(server(f"{runner} a"), {name: "https://x"})
    assert not published_package(StdioServer("s", "npx", ("a",), {"NODE_OPTIONS": "-r ./b"}))
