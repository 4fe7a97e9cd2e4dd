"""The flow validator: parsed JSON in, issues out. Pure; it reads no file and runs no flow.

`shape` checks a document against the format. `validator` takes one that passed and checks its
`graph`, its references and its `dataflow`, which infers `schemas` to judge `expressions`.
"""

from supervisor.bundle.flows.issues import FlowIssue
from supervisor.bundle.flows.references import KnownReferences, ToolSchemas
from supervisor.bundle.flows.shape import shape_issue
from supervisor.bundle.flows.validator import validate_flow

__all__ = ["FlowIssue", "KnownReferences", "ToolSchemas", "shape_issue", "validate_flow"]
