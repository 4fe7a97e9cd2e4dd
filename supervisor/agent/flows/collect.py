"""The collect node: fill fields from the person's messages, by resolvers and then by the model."""

from typing import Any

from supervisor.agent.flows import prompts
from supervisor.agent.flows.context import Node, NodeContext, Pause, Transition
from supervisor.agent.flows.resolvers import is_present, is_verbatim, run_resolver
from supervisor.agent.flows.scope import MISSING, follow_path, with_value
from supervisor.bundle.flows.expressions import unwrap_path

MAX_TURNS = 10


def collect(node: Node, stage: NodeContext) -> Transition | Pause:
    name, progress, required = node["id"], stage.progress, _required(node)
    progress.latest_collect = name
    values = progress.collected.get(name)
    if (message := stage.consume()) is not None:
        progress.turns[name] = progress.turns.get(name, 0) + 1
        if progress.turns[name] <= node.get("maxTurns", MAX_TURNS):
            values = _read(node, stage, message, values or {})
        elif required.keys() - (values or {}).keys():
            return {"escalate": f"{name} is incomplete after {progress.turns[name] - 1} turns"}
    if values is None:
        # A run may begin without a message, and what the host has passed need not be asked for.
        values = {key: found[0] for key, found in _resolve(node, stage, "", {}).items()}
    stage.keep(collected={**progress.collected, name: values})
    if missing := [key for key in required if key not in values]:
        default = f"What should I put for {', '.join(missing)}?"
        stage.say(stage.scope.render(node["ask"]) if "ask" in node else default)
        return Pause("waiting")
    state = progress.state if "assign" in node else {**progress.state, **values}
    for target, source in node.get("assign", {}).items():
        if (value := follow_path(values, unwrap_path(source).split("."))) is not MISSING:
            state = with_value(state, target, value, stage.budget)
    stage.keep(state=state, results={**progress.results, name: values})
    transition: Transition = node.get("next", "stay")
    return transition


def _read(node: Node, stage: NodeContext, message: str, known: dict[str, Any]) -> dict[str, Any]:
    required = _required(node)
    settled = _settled(node, known)
    resolved = _resolve(node, stage, message, known)
    values = {key: value for key, value in known.items() if key not in resolved}
    values |= {key: found[0] for key, found in resolved.items() if len(found) == 1}
    fields: dict[str, Any] = {key: {} for key in required} | _properties(node)
    rest = {key: each for key, each in fields.items() if key not in settled and key not in resolved}
    resolvable = {resolver["field"] for resolver in node.get("resolvers", ())}
    takes_model = (rest.keys() & required.keys()) - resolvable
    if not (rest and (stage.world.has_model or takes_model)):
        return values
    # Nothing is required of the model, or it would make up what the person has not said.
    schema = {**node["schema"], "type": "object", "properties": rest, "required": []}
    answer = stage.consult(prompts.EXTRACT, node, schema)
    verbatim = set(node.get("verbatimFields", ()))
    return values | {
        key: value
        for key, value in ({} if answer is MISSING else answer).items()
        if key in rest
        and is_present(value)
        and (key not in verbatim or is_verbatim(value, message))
    }


def _settled(node: Node, known: dict[str, Any]) -> dict[str, Any]:
    """Once the node is complete, a message can only be a correction, and of any field."""
    return known if _required(node).keys() - known.keys() else {}


def _resolve(
    node: Node, stage: NodeContext, message: str, known: dict[str, Any]
) -> dict[str, list[Any]]:
    """For each field, what the first of its resolvers that finds anything finds."""
    settled, resolved = _settled(node, known), dict[str, list[Any]]()
    for resolver in node.get("resolvers", ()):
        key = resolver["field"]
        # A path corrects nothing: it would undo what the person has said.
        is_done = key in (known if resolver["kind"] == "jsonpath" else settled) or key in resolved
        if not is_done and (found := run_resolver(resolver, message, stage.scope)):
            resolved[key] = found
    return resolved


def _required(node: Node) -> dict[str, None]:
    names = node.get("required", node["schema"].get("required"))
    names = names if isinstance(names, list) else _properties(node)
    return dict.fromkeys(name for name in names if isinstance(name, str))


def _properties(node: Node) -> dict[str, Any]:
    properties = node["schema"].get("properties")
    return properties if isinstance(properties, dict) else {}
