"""The collect node: fill fields from the person's messages, by resolvers and then by the model."""

from typing import Any

from supervisor.agent.flows import prompts
from supervisor.agent.flows.context import Node, NodeContext, Pause, Transition
from supervisor.agent.flows.resolvers import is_present, is_verbatim, run_resolver
from supervisor.agent.flows.scope import MISSING, follow_path, with_value
from supervisor.bundle.flows.expressions import unwrap_path

MAX_TURNS = 10

Fields = dict[str, Any]


def collect(node: Node, context: NodeContext) -> Transition | Pause:
    """Read the pending message. Ask for what is still missing, or else write the state."""
    name, progress = node["id"], context.progress
    progress.latest_collect = name
    values = progress.collected.get(name)
    if (message := context.consume_message()) is not None:
        progress.turns[name] = progress.turns.get(name, 0) + 1
        if progress.turns[name] <= node.get("maxTurns", MAX_TURNS):
            values = _read_message(node, context, message, values or {})
        elif _missing(node, values or {}):
            return {"escalate": f"{name} is incomplete after {progress.turns[name] - 1} turns"}
    if values is None:
        # A run may begin without a message, and what the host has passed need not be asked for.
        resolved = _resolve(node, context, message="", known={})
        values = {key: first for key, (first, *_) in resolved.items()}
    context.update(collected={**progress.collected, name: values})
    if missing := _missing(node, values):
        default = f"What should I put for {', '.join(missing)}?"
        context.say(context.scope.render(node["ask"]) if "ask" in node else default)
        return Pause("waiting")
    state = progress.state if "assign" in node else {**progress.state, **values}
    for target, source in node.get("assign", {}).items():
        if (value := follow_path(values, unwrap_path(source).split("."))) is not MISSING:
            state = with_value(state, target, value, context.budget)
    context.update(state=state, results={**progress.results, name: values})
    transition: Transition = node.get("next", "stay")
    return transition


def _read_message(node: Node, context: NodeContext, message: str, known: Fields) -> Fields:
    """The `known` fields, with those that the message gives or corrects.

    A field for which a resolver finds several values is left empty, to be asked for again.
    """
    required, resolved = _required(node), _resolve(node, context, message, known)
    values = {key: value for key, value in known.items() if key not in resolved}
    values |= {key: matches[0] for key, matches in resolved.items() if len(matches) == 1}
    schemas: Fields = {key: {} for key in required} | _properties(node)
    decided = _fixed(node, known).keys() | resolved.keys()
    wanted = {key: schema for key, schema in schemas.items() if key not in decided}
    resolvable = {resolver["field"] for resolver in node.get("resolvers", ())}
    needs_model = (wanted.keys() & required) - resolvable
    if wanted and (context.runtime.has_model or needs_model):
        values |= _extract(node, context, message, wanted)
    return values


def _extract(node: Node, context: NodeContext, message: str, wanted: Fields) -> Fields:
    """Ask the model for the `wanted` fields. None is required, or the model would invent it."""
    schema = {**node["schema"], "type": "object", "properties": wanted, "required": []}
    if (answer := context.ask_model(prompts.EXTRACT, node, schema)) is MISSING:
        return {}
    given = {key: value for key, value in answer.items() if key in wanted and is_present(value)}
    verbatim = given.keys() & node.get("verbatimFields", ())
    invented = {key for key in verbatim if not is_verbatim(given[key], message)}
    return {key: value for key, value in given.items() if key not in invented}


def _resolve(node: Node, context: NodeContext, message: str, known: Fields) -> dict[str, list[Any]]:
    """For each field, the matches of its first resolver that has any."""
    fixed, resolved = _fixed(node, known), dict[str, list[Any]]()
    for resolver in node.get("resolvers", ()):
        key = resolver["field"]
        # A path never corrects a known field: it would undo what the person has said.
        is_done = key in (known if resolver["kind"] == "jsonpath" else fixed) or key in resolved
        if not is_done and (matches := run_resolver(resolver, message, context.scope)):
            resolved[key] = matches
    return resolved


def _fixed(node: Node, known: Fields) -> Fields:
    """The fields that a message can't change. Once all are filled, it may correct any of them."""
    return known if _missing(node, known) else {}


def _missing(node: Node, known: Fields) -> list[str]:
    return [key for key in _required(node) if key not in known]


def _required(node: Node) -> list[str]:
    """The node's `required` fields, else those of its schema, else all the schema's properties."""
    names = node.get("required", node["schema"].get("required"))
    names = names if isinstance(names, list) else _properties(node)
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _properties(node: Node) -> Fields:
    properties = node["schema"].get("properties")
    return properties if isinstance(properties, dict) else {}
