"""Run the flows of a kernel's plugins.

Pure: `scope` (paths, templates, mappings), `predicates`, `reading` (resolvers, yes or no) and
`prompts`. `walk` takes a run from one wait to the next, with `nodes`, `collect` and `gates`, which
work on a `stage`. It is plain blocking code in a worker thread, and reaches tools, the model and
the disk only through its `world`. `host` provides that, with `registration`, `tools` and `store`,
which keeps each run's `record`.
"""

from supervisor.agent.flows.host import Flows
from supervisor.agent.flows.values import FlowError, FlowInfo, FlowTurn

__all__ = ["FlowError", "FlowInfo", "FlowTurn", "Flows"]
