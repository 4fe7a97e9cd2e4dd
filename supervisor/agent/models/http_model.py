"""A model that an HTTP endpoint serves, whichever dialect it speaks."""

import gc
from functools import cache
from importlib import import_module
from types import ModuleType

import trio

from supervisor.agent.models.exchange import ModelEndpoint, ModelExchange, WireFormat
from supervisor.agent.models.history import normalise_request
from supervisor.agent.models.interface import ModelError, ModelReply, ModelRequest, OnText
from supervisor.agent.models.reply_builder import ReplyBuilder
from supervisor.extproto.values import Image
from supervisor.text import printable

# A shorter one is a placeholder for a local server, and masking it would garble the message.
_SHORTEST_KEY = 4


class HttpModel:
    def __init__(
        self, name: str, window: int, endpoint: ModelEndpoint, dialect: WireFormat
    ) -> None:
        self.name = name
        self.window = window
        self._provider, _, self._model = name.partition(":")
        self._endpoint = endpoint
        self._dialect = dialect
        self._refused: set[Image] = set()

    def __repr__(self) -> str:
        return f"<model {self.name}>"

    @property
    def secrets(self) -> dict[str, str]:
        """Its key by name, for masking in whatever plugins are shown."""
        return {f"{self._endpoint.prefix}_API_KEY": self._endpoint.key}

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        try:
            return await self._ask(request, on_text)
        except ModelError as error:
            failure = error
        # A model without sight, or one bad image from a plugin, must not end the run.
        images = {image for message in request.messages for image in message.images}
        if images - self._refused and _blames_an_image(failure):
            self._refused |= images
            return await self.complete(request, on_text)
        # Raised out here, it has no context that holds the request and its headers.
        raise self._presentable(failure)

    async def _ask(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        # The import takes seconds, during which plugins must still be served.
        sdk = await trio.to_thread.run_sync(_load, self._provider, abandon_on_cancel=True)
        draft = ReplyBuilder(on_text)
        exchange = ModelExchange(self._endpoint, sdk, self._dialect)
        await exchange.run(self._model, normalise_request(request, self._refused), draft)
        return draft.finish(request, self.name)

    def _presentable(self, error: ModelError) -> ModelError:
        key, text = self._endpoint.key, f"{self.name}: {error}"
        return ModelError(
            printable(text.replace(key, "[key]") if len(key) >= _SHORTEST_KEY else text, 500),
            is_transient=error.is_transient,
            retry_after=error.retry_after,
            is_too_long=error.is_too_long,
        )


def _blames_an_image(error: ModelError) -> bool:
    """Only a refusal of the whole request, before which no text was heard."""
    text = str(error).lower()
    is_refusal = text.startswith(("http 400", "http 422", "http 500")) and not error.is_too_long
    return is_refusal and any(word in text for word in ("image", "multimodal", "vision"))


@cache
def _load(package: str) -> ModuleType:
    # The SDKs define thousands of classes, and the collector would take a third of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(package)
    except ImportError as error:
        raise ModelError(f"{error}. Install plugsup again, with its extra [agent]") from None
    finally:
        if was_collecting:
            gc.enable()
