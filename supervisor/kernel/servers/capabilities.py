"""Decide which capabilities a legacy process is told, as it is told only once, when it starts.

A process that can only ever have one client is told that client's. One that clients share is told
all, except for the questions that none of its present clients can answer. If a client that can
answer them comes later, and finds the process unused, it gets a new one.
"""

from collections.abc import Mapping

from msgspec import Raw

from supervisor.kernel.client.permissions import Told
from supervisor.kernel.model.calls import Caller
from supervisor.kernel.servers.child import Child, ChildOwner
from supervisor.kernel.servers.project_lists import NO_PROJECT

_QUESTIONS = frozenset({"elicitation", "sampling"})


def what_to_tell(pool: ChildOwner, child: Child, project: str) -> Told | None:
    """None if the process is to be told all that any client may have."""
    context, listing = pool.context, pool.listing
    declared = [context.capabilities.get(caller) for caller in _callers_of(pool, child)]
    known = [capabilities for capabilities in declared if capabilities is not None]
    if not known or len(known) < len(declared):
        return None
    if context.has_one_client or listing.scope == "session":
        # For a client without roots, plugsup answers with the workspace if that is granted.
        ours = {"roots": Raw(b"{}")} if pool.spec.settings.includes_workspace else {}
        return Told(ours | child.permissions.permitted(known[0]), context.has_one_client)
    # Its lists may depend on what it is told, and are to be cached or pinned for all clients.
    listed = listing.lists.find(project)
    if listing.is_pinned or not listed or listing.is_stale(project, capabilities=None):
        return None
    if {project, NO_PROJECT}.isdisjoint(listed.projects):
        return None
    everything, lacking = child.permissions.everything(), _QUESTIONS.difference(*known)
    if lacking.isdisjoint(everything):
        return None
    return Told({name: each for name, each in everything.items() if name not in lacking})


def should_make_way(
    pool: ChildOwner, child: Child, caller: Caller, capabilities: Mapping[str, Raw]
) -> bool:
    """Whether a process was told less than this new client can answer, and nobody else needs it."""
    client = child.current_mcp_client()
    if not (client and client.told) or client.is_busy or _callers_of(pool, child) != [caller]:
        return False
    answerable = _QUESTIONS.intersection(child.permissions.permitted(capabilities))
    return not answerable.issubset(client.told.capabilities)


def _callers_of(pool: ChildOwner, child: Child) -> list[Caller]:
    return [caller for caller in pool.context.sessions if pool.scope_of(caller) == child.scope]
