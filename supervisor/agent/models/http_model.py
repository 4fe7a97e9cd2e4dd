"""A model behind an HTTP endpoint, in any of the supported wire formats."""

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

# A shorter key is a placeholder for a local server, and masking it would garble the message.
_MIN_KEY_LENGTH = 4


class HttpModel:
    """A `Model` that sends each request to an endpoint, through the provider's SDK.

    Its errors are one printable line, which begins with the model's name and never shows the key.
    Images that the endpoint has refused once are left out of all later requests.
    """

    def __init__(
        self, name: str, window: int, endpoint: ModelEndpoint, wire_format: WireFormat
    ) -> None:
        self.name = name
        self.window = window
        self._provider, _, self._model = name.partition(":")
        self._endpoint = endpoint
        self._wire_format = wire_format
        self._refused_images: set[Image] = set()

    def __repr__(self) -> str:
        return f"<model {self.name}>"

    @property
    def secrets(self) -> dict[str, str]:
        """The API key by its variable's name, to be masked in whatever plugins are shown."""
        return {f"{self._endpoint.prefix}_API_KEY": self._endpoint.key}

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        try:
            return await self._request(request, on_text)
        except ModelError as error:
            failure = error
        # A model without sight, or one bad image from a plugin, must not end the run.
        images = {image for message in request.messages for image in message.images}
        if images - self._refused_images and _blames_an_image(failure):
            self._refused_images |= images
            return await self.complete(request, on_text)
        # Raised outside `except`, so that no __context__ holds the request and its headers.
        raise self._masked(failure)

    async def _request(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        # The import takes seconds, during which plugins must still be served.
        sdk = await trio.to_thread.run_sync(_import_sdk, self._provider, abandon_on_cancel=True)
        reply = ReplyBuilder(on_text)
        exchange = ModelExchange(self._endpoint, sdk, self._wire_format, reply)
        await exchange.run(self._model, normalise_request(request, self._refused_images))
        return reply.finish(request, self.name)

    def _masked(self, error: ModelError) -> ModelError:
        """A new error that begins with the model's name, is printable, and hides the key."""
        key, text = self._endpoint.key, f"{self.name}: {error}"
        return ModelError(
            printable(text.replace(key, "[key]") if len(key) >= _MIN_KEY_LENGTH else text, 500),
            is_transient=error.is_transient,
            retry_after=error.retry_after,
            is_too_long=error.is_too_long,
        )


def _blames_an_image(error: ModelError) -> bool:
    """Whether an HTTP error is about an image. No text has streamed then, so we can retry."""
    text = str(error).lower()
    is_refusal = text.startswith(("http 400", "http 422", "http 500")) and not error.is_too_long
    return is_refusal and any(word in text for word in ("image", "multimodal", "vision"))


@cache
def _import_sdk(package: str) -> ModuleType:
    """Import an SDK with the garbage collector off.

    The SDKs define thousands of classes, and collecting would take a third of the time.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(package)
    except ImportError as error:
        raise ModelError(f"{error}. Install plugsup again, with its extra [agent]") from None
    finally:
        if was_collecting:
            gc.enable()
