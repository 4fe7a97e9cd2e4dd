"""A request of 2026-07-28: one POST, answered in JSON or, if there is more to tell, as a stream.

The rules for headers and statuses are the SDK's. Its handler around them is not used, because it
serves only its own typed `Server`, which drops fields that it does not know.
"""

from contextlib import closing
from typing import Any

import msgspec
import trio
from mcp.shared import inbound
from mcp_types import HEADER_MISMATCH
from msgspec import Raw, Struct, field
from starlette.datastructures import Headers

from supervisor.gateway.http.exchange import HttpExchange, HttpRefusalError
from supervisor.gateway.http.principal import Principal
from supervisor.gateway.http.responses import PING_SECONDS, check_accept, send_response
from supervisor.ipc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    Error,
    Notification,
    Request,
    is_object,
    parse,
)
from supervisor.ipc.messages import PARSE_ERROR, Reply
from supervisor.kernel.model.protocol import CAPABILITIES_KEY, VERSION_KEY
from supervisor.text import has_more_values

# Comparing headers with arguments takes both apart, on the event loop.
MAX_COMPARED_VALUES = 200_000

# From a sound request, the generic codes are ordinary outcomes.
_STATUS = {
    code: status
    for code, status in inbound.ERROR_CODE_HTTP_STATUS.items()
    if code not in (PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS)
}


class _StatelessMeta(Struct):
    version: str = field(name=VERSION_KEY)
    capabilities: Raw = field(name=CAPABILITIES_KEY)


class _StatelessParams(Struct):
    meta: _StatelessMeta = field(name="_meta")
    name: str | None = None
    uri: str | None = None
    arguments: Raw = Raw(b"{}")


class _InputSchemaMember(Struct, rename="camel"):
    input_schema: Any = None


def is_stateless(request: Request) -> bool:
    return not isinstance(parse(request.params, _StatelessParams), Error)


async def serve_stateless(
    exchange: HttpExchange, bearer: Principal, message: Request | Notification | Reply | None
) -> None:
    if message is None:
        exchange.headers["allow"] = "POST"
        raise HttpRefusalError(405, "This version of MCP uses only POST")
    if isinstance(message, Reply):
        raise HttpRefusalError(400, "The body must be a request or a notification")
    if isinstance(message, Notification):
        # None has a meaning here, and a cancellation could name another client's request.
        version = exchange.request.headers[inbound.MCP_PROTOCOL_VERSION_HEADER]
        if rejection := inbound.unsupported_protocol_version_rejection(version):
            raise HttpRefusalError(400, _as_error(rejection))
        await exchange.respond(202)
        return
    check_accept(exchange, message.id)
    if error := await _fault(exchange, bearer, message):
        raise HttpRefusalError(inbound.ERROR_CODE_HTTP_STATUS[error.code], error, message.id)
    with closing(bearer.new_outbox()) as outbox, outbox.on_overflow:
        async with trio.open_nursery() as nursery:

            async def answer() -> None:
                outbox.reply(message.id, await bearer.answer(bearer.stateless, message, outbox))

            nursery.start_soon(answer)
            await send_response(exchange, outbox, _STATUS, PING_SECONDS)
            nursery.cancel_scope.cancel()


async def _fault(exchange: HttpExchange, bearer: Principal, request: Request) -> Error | None:
    headers = exchange.request.headers
    if twice := inbound.find_duplicated_routing_header(headers.items()):
        return Error(HEADER_MISMATCH, f"The header {twice} appears more than once")
    params = parse(request.params, _StatelessParams)
    if isinstance(params, Error):
        return params
    if not is_object(params.meta.capabilities):
        return Error(INVALID_PARAMS, f"{CAPABILITIES_KEY} must be an object")
    meta = {VERSION_KEY: params.meta.version, CAPABILITIES_KEY: {}}
    outline = {"_meta": meta, "name": params.name, "uri": params.uri}
    body = {"method": request.method, "params": outline}
    verdict = inbound.classify_inbound_request(body, headers=headers)
    if isinstance(verdict, inbound.InboundLadderRejection):
        return _as_error(verdict)
    if request.method != "tools/call":
        return None
    return await _argument_fault(bearer, params, headers)


async def _argument_fault(
    bearer: Principal, params: _StatelessParams, headers: Headers
) -> Error | None:
    """A proxy may have decided by an `Mcp-Param-` header, so it must say what the body says."""
    kernel, tool_name = bearer.kernel, params.name or ""
    if not kernel.registered_tool(tool_name) and any(
        name.startswith("mcp-param-") for name in headers
    ):
        await kernel.wait_for_lists(bearer.caller)
    offered = kernel.registered_tool(tool_name)
    if not offered or inbound.X_MCP_HEADER_KEY.encode() not in offered.tool.raw:
        return None
    texts = offered.tool.raw, bytes(params.arguments)
    if any(has_more_values(text, MAX_COMPARED_VALUES) for text in texts):
        return Error(INVALID_PARAMS, "There are too many values to compare with the headers")
    tool, arguments = parse(offered.tool.raw, _InputSchemaMember), parse(params.arguments, object)
    if isinstance(tool, Error) or isinstance(arguments, Error):
        return Error(INVALID_PARAMS, "The arguments cannot be compared with the headers")
    given = arguments if isinstance(arguments, dict) else {}
    rejection = inbound.validate_mcp_param_headers(tool.input_schema, given, headers)
    return _as_error(rejection) if rejection else None


def _as_error(rejection: inbound.InboundLadderRejection) -> Error:
    data = [Raw(msgspec.json.encode(rejection.data))] if rejection.data else []
    return Error(rejection.code, rejection.message, *data)
