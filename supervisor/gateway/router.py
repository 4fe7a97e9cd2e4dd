"""Where a request for a tool, a prompt, a resource or a completion goes."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from supervisor.gateway import eras
from supervisor.gateway.skills import SkillsExtension
from supervisor.gateway.tool_view import GATEWAY_TOOLS, ToolView
from supervisor.ipc import INTERNAL_ERROR, INVALID_PARAMS, Error, parse
from supervisor.kernel import Call, Kernel, ToolResult
from supervisor.kernel.servers.pool import ServerPool
from supervisor.text import printable

_NO_COMPLETION: dict[str, object] = {"completion": {"values": []}}


class _CompletionReference(Struct):
    type: str
    name: str = ""
    uri: str = ""


class GatewayRouter:
    def __init__(self, kernel: Kernel, menu: ToolView, skills: SkillsExtension) -> None:
        self._kernel = kernel
        self._menu = menu
        self._skills = skills

    async def call_tool(self, call: Call, version: str) -> object:
        if call.tool not in GATEWAY_TOOLS:
            result = await self._kernel.dispatch(call)
            return result.error or eras.result_for(version, result)
        await self._kernel.await_lists(call.caller)
        await self._kernel.runs.get_or_create(call.caller).refresh()
        found = self._menu.resolve(call)
        result = found if isinstance(found, ToolResult) else await self._kernel.dispatch(found)
        # The tool that the client called exists, even if the one that it named does not.
        return (found is call and result.error) or eras.result_for(version, result)

    async def get_prompt(self, call: Call, version: str) -> object:
        await self._kernel.await_lists(call.caller)
        if not (found := self._kernel.library.prompt(call.tool)):
            return Error(INVALID_PARAMS, f"Unknown prompt: {printable(call.tool, 100)}")
        params = {"name": found[1], "arguments": call.arguments}
        return await self._request(found[0], "prompts/get", params, call, version)

    async def read_resource(self, call: Call, version: str) -> object:
        if self._skills.owns(uri := call.tool):
            content = await self._skills.read(uri)
            return (
                content if isinstance(content, Error) else eras.uncacheable_result(version, content)
            )
        await self._kernel.await_lists(call.caller, resources=True)
        if not (family := self._kernel.library.owner(uri, call.caller)):
            return eras.no_such_resource(version, uri)
        reply = await self._request(family, "resources/read", {"uri": uri}, call, version)
        if isinstance(reply, Error):
            return eras.resource_error(version, reply, uri)
        return eras.with_cache_defaults(version, reply)

    async def complete(self, call: Call, version: str) -> object:
        """`call.arguments` are the request's parameters."""
        members = parse(call.arguments, dict[str, Raw])
        params = {} if isinstance(members, Error) else members
        reference = parse(params.get("ref", b""), _CompletionReference)
        if isinstance(reference, Error):
            return Error(INVALID_PARAMS, "completion/complete needs a ref")
        await self._kernel.await_lists(call.caller)
        family = self._kernel.library.owner(reference.uri, call.caller) if reference.uri else None
        if reference.type == "ref/prompt" and (
            found := self._kernel.library.prompt(reference.name)
        ):
            family = found[0]
            params["ref"] = Raw(msgspec.json.encode({"type": reference.type, "name": found[1]}))
        if not (family and family.catalogue):
            return Error(INVALID_PARAMS, "No prompt or resource has this reference")
        if "completions" not in family.catalogue.capabilities:
            return eras.gateway_result(version, _NO_COMPLETION)
        return await self._request(family, "completion/complete", params, call, version)

    async def _request(
        self,
        family: ServerPool,
        method: str,
        params: Mapping[str, object],
        call: Call,
        version: str,
    ) -> Raw | Error:
        result = await self._kernel.request(family, method, params, call)
        if result.is_error:
            return result.error or Error(INTERNAL_ERROR, result.text)
        return eras.with_result_type(version, result)
