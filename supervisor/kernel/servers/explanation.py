"""Add to a call's result what the sandbox may have had to do with it. advice.py has the words."""

from supervisor.egress.denials import HOLD_SECONDS
from supervisor.kernel.model.calls import Call, ToolResult
from supervisor.kernel.servers import advice
from supervisor.kernel.servers.child import Child
from supervisor.kernel.servers.pool import ServerPool
from supervisor.kernel.servers.refusals import refused_connections
from supervisor.launch.watch.values import is_network_error

NOT_SENT = "This call was not sent."
# A longer result is taken to be data, whatever words it has.
MAX_DISGUISED_BYTES = 1500
MAX_MENTIONED = 20


def explain_error(
    pool: ServerPool,
    child: Child,
    method: str,
    call: Call,
    result: ToolResult,
    mark: int,
    began: float,
) -> ToolResult:
    """An error result, with the sandbox's part in it. `mark` is the audit's when the call began."""
    if (
        result.is_refusal
        or pool.context.options.watched
        or len(result.raw) > advice.MAX_RESULT_BYTES
    ):
        return result
    error = result.text[: advice.MAX_ERROR]
    connections = refused_connections(child.audit, mark, error)
    # Nothing tells which call a connection was for, and its refusal may be reported late.
    was_alone = pool.count_calls(child) == 1 and child.call_ended_at < began - HOLD_SECONDS
    lines = list(advice.advice_on_connections(connections, error, was_alone=was_alone))
    spec, workspace = pool.spec, call.caller.workspace or pool.context.workspace
    if method == "tools/call" and not error.endswith(NOT_SENT):
        why = advice.why_command(spec, workspace)
        arguments = bytes(call.arguments)[: advice.MAX_ERROR].decode(errors="replace")
        # A refused connection explains an error about the network, and `why` would add nothing.
        is_explained = connections and is_network_error(error)
        if connections and advice.is_default_port(spec, connections[0], [arguments]):
            lines.insert(0, advice.pointer_to(why, call, advice.DEFAULT_PORT))
        elif advice.names_own_home(error, pool.context.launcher.planner.paths.state):
            lines.insert(0, advice.pointer_to(why, call, advice.OWN_HOME))
        elif not is_explained and advice.may_be_refusal(spec, call, error, workspace):
            lines.append(advice.pointer_to(why, call, advice.ANY_REFUSAL))
    return advice.with_lines(result, lines)


def explain_success(
    pool: ServerPool, child: Child, call: Call, result: ToolResult, mark: int
) -> ToolResult:
    """A result that is no error, with any refusal that its server may have kept to itself.

    Many servers answer "no results", or give an error's text as an ordinary result. Only an MCP
    client gets the lines. Any other caller has the log, and may be a program that parses the text.
    """
    # Every call comes here, so these two tests are cheap.
    was_refused = child.audit.mark() != mark
    is_short = len(result.raw) <= MAX_DISGUISED_BYTES
    may_be_error = is_short and b"/" in bytes(memoryview(call.arguments)[: advice.MAX_ERROR])
    if not (was_refused or may_be_error) or call.chain or call.view_of:
        return result
    if len(result.raw) > advice.MAX_RESULT_BYTES or pool.context.options.watched:
        return result
    spec, workspace = pool.spec, call.caller.workspace or pool.context.workspace
    lines = []
    if was_refused and call.client and child is pool.child_for(call.caller):
        lines += _mention_connections(child, mark)
    if may_be_error and advice.is_disguised_refusal(spec, call, result.text, workspace):
        why = advice.why_command(spec, workspace)
        lines.append(advice.pointer_to(why, call, advice.DISGUISED))
        if not call.client:
            pool.reporter.emit("notice", advice.pointer_for_log(why, call))
    return advice.with_lines(result, lines) if call.client else result


def _mention_connections(child: Child, mark: int) -> list[str]:
    """The lines for those connections refused since `mark` of which no client has yet heard."""
    mentioned = child.audit.mentioned
    refused = refused_connections(child.audit, mark, "") if len(mentioned) < MAX_MENTIONED else []
    new = [each for each in refused if each.target not in mentioned][: advice.MAX_CONNECTIONS]
    mentioned.update(each.target for each in new)
    return list(advice.advice_on_success(new))
