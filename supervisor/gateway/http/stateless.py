"""Serve a modern request, which is one POST that belongs to no session.

Its headers repeat parts of its body, and must agree with it. The rules for that and for statuses
are the SDK's. The SDK's handler is not used, because it serves only its own typed `Server`, which
drops fields that it does not know.
"""

from contextlib import closing

import trio
from mcp.shared import inbound
from mcp_types import HEADER_MISMATCH
from msgspec import Raw, Struct, field
from starlette.datastructures import Headers

from supervisor.gateway.http.exchange import HttpExchange, HttpRefusalError
from supervisor.gateway.http.outbox import PING_SECONDS, check_accept, send_response
from supervisor.gateway.http.principal import ClientMessage, Principal
from supervisor.ipc import INVALID_PARAMS, INVALID_REQUEST, Error, Request, is_object, parse
from supervisor.ipc.messages import PARSE_ERROR, Notification, Reply, members_of, to_raw
from supervisor.kernel.model.protocol import CAPABILITIES_KEY, VERSION_KEY
from supervisor.text import has_more_values

# Comparing headers with arguments takes both apart, on the event loop.
MAX_COMPARED_VALUES = 200_000

# The HTTP status for an error in a reply. After our checks, the generic codes are ordinary: 200.
_GENERIC = (PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS)
_STATUS = {code: s for code, s in inbound.ERROR_CODE_HTTP_STATUS.items() if code not in _GENERIC}


class _StatelessMeta(Struct):
    """What a modern request must have in its `_meta`."""

    version: str = field(name=VERSION_KEY)
    capabilities: Raw = field(name=CAPABILITIES_KEY)


class _StatelessParams(Struct):
    """The members that headers repeat. They stay raw, as each belongs to only some methods."""

    meta: _StatelessMeta = field(name="_meta")
    name: Raw = Raw()
    uri: Raw = Raw()
    task_id: Raw = field(name="taskId", default=Raw())
    arguments: Raw = Raw(b"{}")


def is_stateless(request: Request) -> bool:
    return not isinstance(parse(request.params, _StatelessParams), Error)


async def serve_stateless(
    exchange: HttpExchange, principal: Principal, message: ClientMessage
) -> None:
    if message is None:
        exchange.headers["allow"] = "POST"
        raise HttpRefusalError(405, "This version of MCP uses only POST")
    if isinstance(message, Reply):
        raise HttpRefusalError(400, "The body must be a request or a notification")
    if isinstance(message, Notification):
        # No notification has a meaning here, and a cancellation could name another's request.
        version = exchange.request.headers[inbound.MCP_PROTOCOL_VERSION_HEADER]
        if rejection := inbound.unsupported_protocol_version_rejection(version):
            raise HttpRefusalError(400, _as_error(rejection))
        await exchange.respond(202)
        return
    check_accept(exchange, message.id)
    if error := await _check_headers(exchange.request.headers, principal, message):
        raise HttpRefusalError(inbound.ERROR_CODE_HTTP_STATUS[error.code], error, message.id)
    with closing(principal.new_outbox()) as outbox, outbox.on_overflow:
        async with trio.open_nursery() as nursery:

            async def answer() -> None:
                outcome = await principal.answer(principal.stateless, message, outbox)
                outbox.reply(message.id, outcome, _STATUS)

            nursery.start_soon(answer)
            await send_response(exchange, outbox, stream_after=PING_SECONDS)
            nursery.cancel_scope.cancel()


async def _check_headers(headers: Headers, principal: Principal, request: Request) -> Error | None:
    """Return an error if the headers and the body disagree."""
    if twice := inbound.find_duplicated_routing_header(headers.items()):
        return Error(HEADER_MISMATCH, f"The header {twice} appears more than once")
    params = parse(request.params, _StatelessParams)
    if isinstance(params, Error):
        return params
    if not is_object(params.meta.capabilities):
        return Error(INVALID_PARAMS, f"{CAPABILITIES_KEY} must be an object")
    meta = {VERSION_KEY: params.meta.version, CAPABILITIES_KEY: {}}
    subject_key = inbound.NAME_BEARING_METHODS.get(request.method, "")
    raw_subject = {"name": params.name, "uri": params.uri}.get(subject_key)
    subject = parse(raw_subject, str) if raw_subject else None
    if isinstance(subject, Error):
        return subject
    body = {"method": request.method, "params": {"_meta": meta, subject_key: subject}}
    classified = inbound.classify_inbound_request(body, headers=headers)
    if isinstance(classified, inbound.InboundLadderRejection):
        return _as_error(classified)
    if request.method.startswith("tasks/") and (named := headers.get(inbound.MCP_NAME_HEADER)):
        is_same = inbound.decode_header_value(named) == parse(params.task_id, str)
        return None if is_same else Error(HEADER_MISMATCH, "The Mcp-Name header is not the taskId")
    if request.method != "tools/call" or subject is None:
        return None
    kernel = principal.kernel
    if not kernel.registered_tool(subject) and any(h.startswith("mcp-param-") for h in headers):
        await kernel.wait_for_lists(principal.caller)
    registered = kernel.registered_tool(subject)
    return _check_arguments(headers, registered.tool.raw, params.arguments) if registered else None


def _check_arguments(headers: Headers, definition: bytes, raw_arguments: Raw) -> Error | None:
    """Compare the `Mcp-Param-` headers with the arguments: a proxy may have decided by them."""
    if inbound.X_MCP_HEADER_KEY.encode() not in definition:
        return None
    texts = definition, bytes(raw_arguments)
    if any(has_more_values(text, MAX_COMPARED_VALUES) for text in texts):
        return Error(INVALID_PARAMS, "There are too many values to compare with the headers")
    schema = parse(members_of(definition).get("inputSchema", b"null"), object)
    arguments = parse(raw_arguments, object)
    if isinstance(schema, Error) or isinstance(arguments, Error):
        return Error(INVALID_PARAMS, "The arguments cannot be compared with the headers")
    given = arguments if isinstance(arguments, dict) else {}
    rejection = inbound.validate_mcp_param_headers(schema, given, headers)
    return _as_error(rejection) if rejection else None


def _as_error(rejection: inbound.InboundLadderRejection) -> Error:
    data = to_raw(rejection.data) if rejection.data else Raw()
    return Error(rejection.code, rejection.message, data)
