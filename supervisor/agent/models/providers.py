"""From PROVIDER:NAME and the environment to a model."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec

import httpx2
from attrs import frozen

from supervisor.agent.models import anthropic_messages, openai_chat
from supervisor.agent.models.exchange import ModelEndpoint, WireFormat
from supervisor.agent.models.http_model import HttpModel
from supervisor.agent.models.interface import Model, ModelError
from supervisor.text import printable

# A model that reasons, or a server without a GPU, can be silent for minutes.
SILENCE_SECONDS = 300


@frozen
class _Provider:
    dialect: WireFormat
    url: str
    window: int


# Each is named as its SDK is, and so are its variables.
_PROVIDERS = {
    "openai": _Provider(openai_chat, "https://api.openai.com/v1", 128_000),
    "anthropic": _Provider(anthropic_messages, "https://api.anthropic.com", 200_000),
}


def resolve_model(
    spec: str,
    environ: Mapping[str, str] = os.environ,
    *,
    window: int | None = None,
    find_secret: Callable[[str], str] | None = None,
) -> Model:
    """Raises `ModelError`. Contacts nobody, and blocks only while `find_secret` does.

    `find_secret` is asked for a key that `environ` lacks, and raises `LookupError`.
    """
    name, _, model = spec.partition(":")
    if name not in _PROVIDERS or not model.strip() or not model.isprintable():
        forms = " or ".join(f"{known}:NAME" for known in _PROVIDERS)
        raise ModelError(f"'{printable(spec, 100)}' is not a model. Write {forms}")
    if window is not None and window < 1:
        raise ModelError(f"{spec}: its window must be at least 1 token")
    if find_spec(name) is None:
        raise ModelError(
            f"{spec} needs the {name} SDK. Install plugsup again, with its extra [agent]"
        )
    provider, prefix = _PROVIDERS[name], name.upper()
    url = _url(f"{prefix}_BASE_URL", environ, provider.url)
    key = _key(prefix, environ, find_secret, is_needed=url.host == httpx2.URL(provider.url).host)
    endpoint = ModelEndpoint(prefix, url, key, _silence_seconds(environ))
    return HttpModel(spec, window or provider.window, endpoint, provider.dialect)


def _url(variable: str, environ: Mapping[str, str], default: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(environ.get(variable, "").strip() or default)
        # The HTTP client logs its URLs, password and all.
        if url.userinfo:
            raise ModelError(f"{variable} holds a user or password. Take them out, and use a key")
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return url
    raise ModelError(f"{variable} is not a URL. Write http://HOST:PORT/PATH, or https://")


def _key(
    prefix: str,
    environ: Mapping[str, str],
    find_secret: Callable[[str], str] | None,
    is_needed: bool,
) -> str:
    variable = f"{prefix}_API_KEY"
    key, lack = environ.get(variable, "").strip(), f"{variable} is not set"
    if not key and find_secret:
        try:
            key = find_secret(variable).strip()
        except LookupError as error:
            if not isinstance(error, KeyError):
                lack = printable(str(error)) or lack
    if not key and is_needed:
        raise ModelError(f"{lack}. A server that needs no key is named in {prefix}_BASE_URL")
    # The HTTP client would refuse it, and quote it.
    if not re.fullmatch(r"[!-~]*", key):
        raise ModelError(f"{variable} holds a space, or a character that no key has. Set it again")
    return key


def _silence_seconds(environ: Mapping[str, str]) -> float:
    with suppress(ValueError):
        seconds = float(environ.get("PLUGSUP_MODEL_TIMEOUT") or SILENCE_SECONDS)
        if 0 < seconds < math.inf:
            return seconds
    raise ModelError("PLUGSUP_MODEL_TIMEOUT must be a number of seconds, above 0")
