"""Hold a server's tools and instructions against their pins."""

import re
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from supervisor.kernel.client.catalogue import ServerCatalogue
from supervisor.kernel.servers.spec import ServerSpec

# The instructions are pinned like a tool, under a name that no tool can have.
_INSTRUCTIONS = ""


class Withheld(Struct, frozen=True):
    """What differs from its pin: tools, by their published names, and perhaps the instructions."""

    tools: frozenset[str] = frozenset()
    instructions: bool = False
    reason: str = ""

    def __len__(self) -> int:
        return len(self.tools) + 1 if self.instructions else len(self.tools)


def check_pins(spec: ServerSpec, catalogue: ServerCatalogue) -> Withheld:
    """Find what is to be withheld. This blocks.

    Where the server has only shuffled a list in a definition, the catalogue gets the trusted order.
    """
    pins, server = spec.config.pins, spec.storage_key
    published = {own_name: name for name, (_, own_name) in catalogue.tools.items()}
    aliases = catalogue.folder_aliases
    literal = _as_pinned(catalogue, {})
    definitions = _as_pinned(catalogue, aliases)
    try:
        # An older plugsup pinned definitions with the folders as they were.
        aliased = {name: raw for name, raw in literal.items() if raw != definitions[name]}
        definitions |= pins.trusted_among(server, aliased) if aliased else {}
        unshuffled = pins.unshuffle(server, definitions)
        untrusted = pins.review(server, definitions | unshuffled)
    except OSError as error:
        reason = f"its pins cannot be checked: {error}"
        return Withheld(frozenset(catalogue.tools), bool(catalogue.instructions), reason)
    for own_name, pinned in unshuffled.items():
        named = aliases_in(bytes(literal[own_name]), aliases)
        folders = {alias: folder for folder, alias in named.items()}
        raw = _replace_paths(bytes(pinned), folders)
        if own_name == _INSTRUCTIONS:
            catalogue.instructions = msgspec.json.decode(raw, type=str)
        else:
            catalogue.restore_tool(_renamed(raw, published[own_name]), own_name)
    tools = frozenset(published[name] for name in untrusted if name != _INSTRUCTIONS)
    reason = f"it is new or has changed. See `plugsup trust {spec.config.cli_name}`"
    return Withheld(tools, _INSTRUCTIONS in untrusted, reason if untrusted else "")


def aliases_in(content: bytes, aliases: dict[str, str]) -> dict[str, str]:
    """The aliases of the folders that a JSON text names."""
    return {
        folder: alias
        for folder, alias in aliases.items()
        if _replace_paths(content, {folder: alias}) != content
    }


def _as_pinned(catalogue: ServerCatalogue, aliases: dict[str, str]) -> dict[str, Raw]:
    """The definitions without what plugsup chose, so that no new prefix or folder breaks a pin."""
    definitions = {
        own_name: _renamed(_replace_paths(tool.raw, aliases), own_name)
        for tool, own_name in catalogue.tools.values()
    }
    if catalogue.instructions:
        text = msgspec.json.encode(catalogue.instructions)
        definitions[_INSTRUCTIONS] = Raw(_replace_paths(text, aliases))
    return definitions


def _replace_paths(raw: bytes, replacements: dict[str, str]) -> bytes:
    for pair in replacements.items():
        with suppress(UnicodeEncodeError):  # No JSON text could name such a folder.
            old, new = (msgspec.json.encode(path)[1:-1] for path in pair)
            raw = new.join(re.split(re.escape(old) + rb"(?![\w-])", raw))
    return raw


def _renamed(definition: bytes, name: str) -> Raw:
    members = msgspec.json.decode(definition, type=dict[str, Raw])
    return Raw(msgspec.json.encode({**members, "name": name}))
