"""Hide the models' API keys from extensions."""

from supervisor.agent.models.interface import Model
from supervisor.agent.models.retry import RetryingModel
from supervisor.kernel import Kernel

# A shorter key is a placeholder for a local server, and masking it would garble other text.
MIN_KEY_LENGTH = 8


def mask_keys(kernel: Kernel, *models: Model | None) -> None:
    """Have the kernel mask the `secrets` of each model that has any, and of those it wraps."""
    for model in models:
        if isinstance(model, RetryingModel):
            mask_keys(kernel, *model.models)
        keys = getattr(model, "secrets", {}).items()
        kernel.hide_secrets({name: key for name, key in keys if len(key) >= MIN_KEY_LENGTH})
