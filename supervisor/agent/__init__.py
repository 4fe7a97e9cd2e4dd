"""The kernel under an agent loop of our own, and flows. It names no plugin.

    agent       the public face; `seams` settles its options against the plugins' claims
    loop        the order of a run, and `turns` of a turn; `state` is what their parts share
    prompt      each request's prefix; `compaction` shortens the rest
    session     the history, as its `records` make it; `journal` keeps them on disk
    recovery    what a resume makes of open calls
    conductor   the loop's say in each call; `batch` runs one turn's calls
    services    what extensions may ask of the loop; `keys` hides the models' from them
    arguments   a call's arguments against its schema; `results` is what the model sees of it
    checkpoint  the extensions' saved states
    children    forks and delegates
    utf8        text cut to a size in bytes
    models      the providers, retry and fallback
    flows       a plugin's flows, registered and run

The names in `__all__` are imported on first use, since a flow needs no loop.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supervisor.agent.agent import Agent
    from supervisor.agent.flows import FlowError, FlowInfo, Flows, FlowTurn
    from supervisor.agent.models.interface import ModelError
    from supervisor.agent.models.providers import resolve_model
    from supervisor.agent.models.retry import Retry
    from supervisor.agent.models.scripted import ScriptedModel
    from supervisor.agent.values import AgentEvent, Result
    from supervisor.extproto.values import RunLimits

__all__ = [
    "Agent",
    "AgentEvent",
    "FlowError",
    "FlowInfo",
    "FlowTurn",
    "Flows",
    "ModelError",
    "Result",
    "Retry",
    "RunLimits",
    "ScriptedModel",
    "resolve_model",
]

_HOMES = {
    "Agent": "agent.agent",
    "AgentEvent": "agent.values",
    **dict.fromkeys(("FlowError", "FlowInfo", "FlowTurn", "Flows"), "agent.flows"),
    "ModelError": "agent.models.interface",
    "Result": "agent.values",
    "Retry": "agent.models.retry",
    "RunLimits": "extproto.values",
    "ScriptedModel": "agent.models.scripted",
    "resolve_model": "agent.models.providers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"supervisor.{_HOMES[name]}"), name)
