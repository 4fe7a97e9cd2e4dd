"""Say why tools are missing, in sentences for the user that reach them through their model.

A model obeys what it reads here, so nothing in them comes from a server: no tool's name, and no
line of an error. A plugin's name is from a small alphabet, and is in its tools' names anyway.
"""

from collections.abc import Iterator

from supervisor.kernel.model.calls import Caller
from supervisor.kernel.routing.publisher import ToolPublisher
from supervisor.kernel.servers.pool import PoolState, ServerPool


def describe_problems(publisher: ToolPublisher, caller: Caller, rejected: int) -> list[str]:
    """A sentence for each cause. `rejected` counts the plugins that did not load.

    What the user has denied or ejected is not missing.
    """
    sentences = [
        f"{pool.spec.plugin}: {problem}"
        for pool in publisher.pools
        if pool.state is not PoolState.EJECTED and pool.is_offered_to(caller)
        for problem in _problems_of(pool, publisher, caller)
    ]
    if rejected:
        sentences.append(f"{_count(rejected, 'plugin')} not loaded. For the cause: `plugsup check`")
    return list(dict.fromkeys(sentences))


def _problems_of(pool: ServerPool, publisher: ToolPublisher, caller: Caller) -> Iterator[str]:
    spec, listed = pool.spec, pool.listed_in(caller.workspace)
    name, child = spec.config.cli_name, pool.children.get(pool.scope_of(caller))
    if child and (child.state == "ejected" or (child.last_error and not listed)):
        see = "plugsup check" if spec.extension else f"plugsup why {name}"
        yield f"its {spec.noun} is down. For the cause: `{see}`"
    if not listed:
        return
    catalogue, withheld = listed.catalogue, listed.withheld
    rules, trust = spec.settings.tools, f"To review and accept: `plugsup trust {name}`"
    wanted = [t for t in withheld.tools if rules.rule_for(catalogue.policy_names(t)) != "deny"]
    if wanted:
        yield f"{_count(len(wanted), 'tool')} withheld, as new or changed. {trust}"
    if withheld.instructions:
        yield f"its instructions are withheld, as new or changed. {trust}"
    if unfit := catalogue.unfit_tools:
        yield f"{_count(unfit, 'tool')} withheld, as malformed. See `plugsup tools {name}`"
    if lost := publisher.names_lost_by(pool):
        yield f"{_count(len(lost), 'tool')} withheld, for a name that is taken. Set its `prefix`."


def _count(number: int, noun: str) -> str:
    return f"1 {noun} is" if number == 1 else f"{number} {noun}s are"
