"""Find the servers that would lose something if they left their clients, across all tables. No I/O.

plugsup offers a plugin to every client, under a name of its own. So a server must stay where:

- one client has it turned off or has a rule for it that can't be carried over, since any other
  client's copy would reach that client through plugsup;
- a project has another server of the same name, which hides it there.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from supervisor.importer.documents import members_at
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.plugsup_entry import has_plugsup_entry
from supervisor.importer.server_tables import DISABLED, ServerTable, launch_of

_VALUE_KEYS = ("env", "environment", "headers", "http_headers")


def find_obstacles(
    imported: Sequence[ServerTable], others: Sequence[ServerTable]
) -> dict[tuple[ConfigLocation, str], str]:
    """The reason why each such server is to stay, by its table's location and its name.

    `others` are the user's tables that are not being imported. Their rules count too, since their
    clients may use plugsup later. That one has a server turned off counts only if it does so now.
    """
    tables = [*imported, *others]
    users = {t.location.client for t in (*imported, *filter(has_plugsup_entry, others))}
    found = {(t.location, name): why for t in tables for name, why in t.obstacles.items()}
    identities = {
        (table.location, name): _identity(entry)
        for table in tables
        for name, entry in table.entries.items()
    }
    namesakes = defaultdict(list)
    for location, name in identities:
        namesakes[location.client, name].append(location)
    for (location, name), identity in identities.items():
        for other in namesakes[location.client, name]:
            if _are_layered(location, other) and identities[other, name] != identity:
                project = location.project or other.project
                why = f"{location.client} has two servers of this name, and in {project} uses one"
                found.setdefault((location, name), why)
    # A client that will not start plugsup gets nothing through it.
    reached = {table.location for table in tables if table.starts_plugsup}
    held_back = {
        identities[location, name]: (location, name)
        for (location, name), why in found.items()
        if location in reached and (why != DISABLED or location.client in users)
    }
    for key, identity in identities.items():
        if twin := held_back.get(identity):
            location, name = twin
            why = f"{location.client or location.file} would get it too, and there {found[twin]}"
            found.setdefault(key, why)
    for table in tables:
        if not table.starts_plugsup:
            why = f"plugsup is not among the servers that {table.location.client} allows"
            found |= {(table.location, name): why for name in table.entries}
    return found


def _identity(entry: object) -> str:
    """What two entries have in common if they are the same server, in any client's form."""
    launch = launch_of("", entry)
    values = {name: value for key in _VALUE_KEYS for name, value in members_at(entry, key).items()}
    return json.dumps([launch.argv, launch.url, values], sort_keys=True, default=str)


def _are_layered(one: ConfigLocation, other: ConfigLocation) -> bool:
    """Whether a client reads both tables in some project, and prefers one of them."""
    projects = {one.project, other.project}
    if one.client == "opencode":  # It merges all of its files.
        return one != other
    return one.scope != other.scope and len(projects - {None}) == 1
