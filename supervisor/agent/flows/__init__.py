"""Run the flows of a kernel's plugins.

Pure: `scope` (paths, templates, mappings), `predicates`, `reading` (resolvers, yes or no) and
`prompts`. `walk` takes a run from one wait to the next, with `collect`, `action` and `gates`. It is
plain blocking code in a worker thread, and reaches tools, the model and the disk only through its
`World`. `host` provides that, with `registration`, `tools` and `store`.
"""

from supervisor.agent.flows.host import Flows
from supervisor.agent.flows.values import FlowError, FlowInfo, FlowTurn

__all__ = ["FlowError", "FlowInfo", "FlowTurn", "Flows"]
