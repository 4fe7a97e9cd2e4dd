"""Several models as one: each is asked again while its faults may pass, and then the next."""

from collections.abc import Callable, Sequence

import trio
from attrs import field, frozen, validators

from supervisor.agent.models.interface import Model, ModelError, ModelReply, ModelRequest, OnText

# A provider may ask for any pause. None is granted that would look like a hang.
LONGEST_RETRY_AFTER = 60.0


@frozen
class Retry:
    """How often one model is asked, and the seconds between: they double each time."""

    attempts: int = field(default=3, validator=validators.ge(1))
    first_backoff: float = field(default=0.5, validator=validators.ge(0))
    max_backoff: float = field(default=8.0, validator=validators.ge(0))

    def pause(self, attempt: int, retry_after: float | None = None) -> float:
        """The seconds to wait after `attempt`, which counts from 1, has failed."""
        backoff = min(self.first_backoff * 2.0 ** min(attempt - 1, 64), self.max_backoff)
        return max(backoff, min(retry_after or 0, LONGEST_RETRY_AFTER))


class RetryingModel:
    """Has the name and window of the first model, with which every request starts."""

    def __init__(
        self,
        models: Sequence[Model],
        retry: Retry = Retry(),
        on_notice: Callable[[str], None] = lambda notice: None,
    ) -> None:
        if not models:
            raise ValueError("at least one model is needed")
        self.models = tuple(models)
        self._retry = retry
        self._on_notice = on_notice

    @property
    def name(self) -> str:
        return self.models[0].name

    @property
    def window(self) -> int:
        return self.models[0].window

    async def complete(self, request: ModelRequest, on_text: OnText) -> ModelReply:
        for model, following in zip(self.models, self.models[1:], strict=False):
            try:
                return await self._persist(model, request, on_text)
            except ModelError as error:
                # The caller can shorten the request, and so keep the model that was chosen.
                if error.is_too_long:
                    raise
                self._on_notice(f"{error}; falling back to {following.name}")
        return await self._persist(self.models[-1], request, on_text)

    async def _persist(self, model: Model, request: ModelRequest, on_text: OnText) -> ModelReply:
        for attempt in range(1, self._retry.attempts):
            try:
                return await _attempt(model, request, on_text)
            except ModelError as error:
                if not error.is_transient:
                    raise
                pause = self._retry.pause(attempt, error.retry_after)
                self._on_notice(f"{error}; trying again in {pause:.3g} s")
            await trio.sleep(pause)
        return await _attempt(model, request, on_text)


async def _attempt(model: Model, request: ModelRequest, on_text: OnText) -> ModelReply:
    has_spoken = False

    def hear(text: str | None) -> None:
        nonlocal has_spoken
        has_spoken = text is not None
        on_text(text)

    try:
        return await model.complete(request, hear)
    except ModelError:
        if has_spoken:
            on_text(None)
        raise
