"""Make a model from its name, PROVIDER:NAME, and the provider's environment variables."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec

import httpx2

from supervisor.agent.models import anthropic_messages, openai_chat
from supervisor.agent.models.http_model import INSTALL_EXTRA, HttpModel, ModelEndpoint, WireFormat
from supervisor.agent.models.interface import Model, ModelError
from supervisor.text import printable

# A model that reasons, or a server without a GPU, can be silent for minutes.
READ_TIMEOUT = 300

FindSecret = Callable[[str], str]

# A provider's name is also its SDK's package, and in capitals the prefix of its variables.
# Each has a wire format, an address of its own, and the context window that we assume.
_PROVIDERS: dict[str, tuple[WireFormat, str, int]] = {
    "openai": (openai_chat, "https://api.openai.com/v1", 128_000),
    "anthropic": (anthropic_messages, "https://api.anthropic.com", 200_000),
}


def resolve_model(
    spec: str,
    environ: Mapping[str, str] = os.environ,
    *,
    window: int | None = None,
    find_secret: FindSecret | None = None,
) -> Model:
    """The model that `spec` names, as PROVIDER:NAME. Raises `ModelError`.

    This contacts no server, and blocks only while `find_secret` does. `find_secret` is asked for
    an API key that `environ` lacks, and raises `LookupError` if it has none.
    """
    name, _, model = spec.partition(":")
    if name not in _PROVIDERS or not model.strip() or not model.isprintable():
        forms = " or ".join(f"{known}:NAME" for known in _PROVIDERS)
        raise ModelError(f"'{printable(spec, 100)}' is not a model. Write {forms}")
    if window is not None and window < 1:
        raise ModelError(f"{spec}: its window must be at least 1 token")
    if find_spec(name) is None:
        raise ModelError(f"{spec} needs the {name} SDK. {INSTALL_EXTRA}")
    wire_format, default_url, default_window = _PROVIDERS[name]
    prefix = name.upper()
    url = _base_url(f"{prefix}_BASE_URL", environ, default_url)
    needs_key = url.host == httpx2.URL(default_url).host
    key = _api_key(prefix, environ, find_secret, needs_key)
    endpoint = ModelEndpoint(prefix, url, key, _read_timeout(environ), wire_format)
    return HttpModel(spec, window or default_window, endpoint)


def _base_url(variable: str, environ: Mapping[str, str], default: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(environ.get(variable, "").strip() or default)
        # The HTTP client logs its URLs, password and all.
        if url.userinfo:
            raise ModelError(f"{variable} holds a user or password. Take them out, and use a key")
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return url
    raise ModelError(f"{variable} is not a URL. Write http://HOST:PORT/PATH, or https://")


def _api_key(
    prefix: str, environ: Mapping[str, str], find_secret: FindSecret | None, is_needed: bool
) -> str:
    variable = f"{prefix}_API_KEY"
    key, problem = environ.get(variable, "").strip(), f"{variable} is not set"
    if not key and find_secret:
        try:
            key = find_secret(variable).strip()
        except LookupError as error:
            if not isinstance(error, KeyError):
                problem = printable(str(error)) or problem
    if not key and is_needed:
        raise ModelError(f"{problem}. A server that needs no key is named in {prefix}_BASE_URL")
    # The HTTP client would refuse such a key, and quote it in its error.
    if not re.fullmatch(r"[!-~]*", key):
        raise ModelError(f"{variable} holds a space, or a character that no key has. Set it again")
    return key


def _read_timeout(environ: Mapping[str, str]) -> float:
    with suppress(ValueError):
        seconds = float(environ.get("PLUGSUP_MODEL_TIMEOUT") or READ_TIMEOUT)
        if 0 < seconds < math.inf:
            return seconds
    raise ModelError("PLUGSUP_MODEL_TIMEOUT must be a number of seconds, above 0")
