"""Run flows: conversations that a plugin ships as a JSON graph of nodes (docs/flows.md).

host            `Flows`, the public class; `values` has what it returns
registration    checks each flow against the kernel's tools; `tools` finds those tools
walk            moves a run from node to node. Start reading here
nodes, collect  the four kinds of node; `gates` has the checks at a flow's end
context         what a node may use; `runtime` connects that to the kernel, model and disk
record          a run as it is stored; `store` has the files
scope, predicates, resolvers, prompts
                pure functions: expressions, reading a message, requests to the model
"""

from supervisor.agent.flows.host import Flows
from supervisor.agent.flows.values import FlowError, FlowInfo, FlowTurn

__all__ = ["FlowError", "FlowInfo", "FlowTurn", "Flows"]
