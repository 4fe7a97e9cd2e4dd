"""The gateway's `instructions`: the plugins' skills, and what each server says of its own use.

Clients put this text in their model's prompt. Some keep only its beginning, so what is short comes
first, and a long text says where the whole of it can be read.
"""

from supervisor.gateway.notices import opening_notice
from supervisor.kernel import Caller, Kernel
from supervisor.settings import is_offered_in
from supervisor.text import printable

INSTRUCTIONS_URI = "plugsup://instructions"
# A handshake waits this long for a server whose lists are not cached, counted from its start.
INSTRUCTIONS_WAIT = 3.0
# In characters: of all servers' instructions together, and of the names of all skills.
MAX_INSTRUCTIONS, MAX_SKILL_NAMES = 32_000, 1500
# Claude Code keeps about 2,000 or 4,000 characters, by its version.
SURELY_KEPT = 2000

_WHERE_TO_READ = f"If these instructions are cut short, read the resource {INSTRUCTIONS_URI}."
_CUT = "\n(The rest is left out.)"


def instructions_of(kernel: Kernel, caller: Caller) -> str:
    """The whole text, which is empty if there is nothing to say."""
    opening = [_first_line(kernel, caller), opening_notice(kernel, caller)]
    rest = [_skills(kernel), *_sections(kernel, caller)]
    if sum(map(len, opening + rest)) > SURELY_KEPT:
        plugins = ", ".join(sorted({server.plugin for server in kernel.instructions(caller)}))
        covered = f" They cover the plugins {printable(plugins, 500)}." if plugins else ""
        opening.append(_WHERE_TO_READ + covered)
    return "\n\n".join(filter(None, opening + rest))


def _first_line(kernel: Kernel, caller: Caller) -> str:
    """Name the plugins. Until its model searches for tools, Codex shows it only this line."""
    workspace = caller.workspace or kernel.workspace
    names = ", ".join(
        name
        for name, config in sorted(kernel.plugins.items())
        if config.plugin.servers and is_offered_in(config.settings.projects, workspace)
    )
    missing = " Some are missing." if kernel.problems(caller) else ""
    return names and f"Tools of {printable(names, 500)}.{missing}"


def _skills(kernel: Kernel) -> str:
    """Name the skills, since a client that defers tools hides the description of `load_skill`."""
    names = ", ".join(
        f"{plugin}/{skill.name}"
        for plugin, config in sorted(kernel.plugins.items())
        for skill in config.plugin.skills.list()
    )
    return names and (
        "Before a task that one of these skills may cover, load it with the tool load_skill, "
        f"which also describes each: {printable(names, MAX_SKILL_NAMES)}"
    )


def _sections(kernel: Kernel, caller: Caller) -> list[str]:
    """A section for each server, shortest first. What the short ones leave, the long ones share."""
    servers = [server for server in kernel.instructions(caller) if server.text.strip()]
    servers.sort(key=lambda server: (len(server.text), server.plugin))
    sections, room = [], MAX_INSTRUCTIONS
    for done, server in enumerate(servers):
        # Every line is quoted, so that none can pose as plugsup's or as another plugin's heading.
        lines = server.text.strip().expandtabs(4).splitlines()
        quoted = "\n".join(f"> {printable(line, MAX_INSTRUCTIONS)}".rstrip() for line in lines)
        share = room // (len(servers) - done)
        room -= min(len(quoted), share)
        if len(quoted) > share:
            quoted = quoted[:share] + _CUT
        names = f", whose names here begin with {server.prefix}" if server.prefix else ""
        sections.append(f"Plugin {server.plugin} says this of its own tools{names}:\n{quoted}")
    return sections
