"""The variables of a child: those of ours that it inherits, those that we set, and its own."""

import re
from collections.abc import Mapping, Sequence

from supervisor.egress import certificate_variables, upstream_variables
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.values import ResolvedServer
from supervisor.launch.view import RESOLVER_FILES, SERVICE_FILES, FileView
from supervisor.launch.view_builder import ViewBuilder
from supervisor.settings import Grants

# Database clients log in as USER unless they are told otherwise.
_INHERITED = ("LANG", "LC_ALL", "TZ", "USER", "LOGNAME")
_PLACEHOLDER = re.compile(r"\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}")


def inherited_variables(
    environ: Mapping[str, str],
    toolchains: Toolchains,
    view: FileView,
    grants: Grants,
    *,
    confines: bool,
) -> dict[str, str]:
    """Return the variables of ours that a child gets, and show it the files for its network."""
    variables = {key: environ[key] for key in _INHERITED if key in environ}
    if not confines or grants.network == "host":
        variables |= upstream_variables(environ)
        for path in RESOLVER_FILES:
            view.add(path)
    elif grants.hosts:
        for path in SERVICE_FILES:
            view.add(path)
    else:
        return variables
    for key, value in certificate_variables(environ).items():
        paths = [path for path in value.split(":") if path.startswith("/")]
        if not any(map(toolchains.is_reached_through_controlled, paths)):
            variables[key] = value
            for path in paths:
                view.add(path)
    return variables


def expand(text: str, reserved: Mapping[str, str]) -> str:
    """Replace ${PLUGIN_ROOT} and ${PLUGIN_DATA} with their values in `reserved`.

    This follows section 9 of Agent Plugins 1.0.0. It takes one pass, so a placeholder that a value
    brings in is not replaced.
    """
    return _PLACEHOLDER.sub(lambda match: reserved[match[1]], text)


def basic_variables(search_path: Sequence[str], home: str, temp: str) -> dict[str, str]:
    """The variables that every sandboxed process gets."""
    return {
        "PATH": ":".join(dict.fromkeys(search_path)),
        "HOME": home,
        "TMPDIR": temp,
        # Under Landlock /etc/gitconfig is unreadable rather than absent, and git stops at that.
        "GIT_CONFIG_NOSYSTEM": "1",
    }


def chosen_variables(
    target: ResolvedServer, grants: Grants, builder: ViewBuilder, reserved: Mapping[str, str]
) -> dict[str, str]:
    """The plugin's own variables, and the user's, which override them."""
    chosen = {key: expand(value, reserved) for key, value in target.server.env.items()}
    chosen |= grants.env
    if "PATH" in chosen:
        # npx and uvx put a package's programs before any PATH.
        first = [target.programs] if target.programs else []
        chosen["PATH"] = ":".join([*first, builder.adapt_path(chosen["PATH"])])
    return chosen
