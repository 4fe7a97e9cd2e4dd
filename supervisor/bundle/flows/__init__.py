"""Validate a flow: parsed JSON in, issues out. Nothing here reads a file or runs a flow.

A flow is a graph of nodes, which docs/flows.md describes. `shape` checks a document against that
format. `validator` takes one that passed, and checks its `graph`, its references and its
data flow, for which it infers `schemas` of the state and checks the `expressions` that read it.

Two kinds of path occur. A place in the document, such as `nodes.2.next`, is called `at`. A data
path, such as `state.room`, is what a flow's expressions read.
"""

from supervisor.bundle.flows.shape import shape_issue
from supervisor.bundle.flows.validator import validate_flow
from supervisor.bundle.flows.values import KnownReferences, ToolSchemas

__all__ = ["KnownReferences", "ToolSchemas", "shape_issue", "validate_flow"]
