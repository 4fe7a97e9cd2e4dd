"""Read what an endpoint says of a failure: the cause, and whether asking again can help. Pure."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from supervisor.agent.models.interface import ModelError

# No code is common to the servers, so each one's words are looked for.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|prompt is too long|maximum (model|prompt) length"
    r"|input token count|request_too_large",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"insufficient_quota|(invalid_request|authentication|permission|billing|not_found)_error"
)


def status_error(status: int, body: object, headers: Mapping[str, str], prefix: str) -> ModelError:
    """`prefix` begins the names of the provider's variables."""
    said, codes = _read(body)
    if status == 401:
        # Its own words may quote a part of the key.
        return ModelError(f"HTTP 401: it does not accept the key. Check {prefix}_API_KEY")
    is_astray = status == 404 or status < 400
    remedy = f" (check the model's name, and {prefix}_BASE_URL)" if is_astray else ""
    message = f"HTTP {status}{remedy}: {said}".removesuffix(": ")
    if status == 413 or (status != 429 and _TOO_LONG.search(f"{said} {codes}")):
        return ModelError(message, is_too_long=True)
    may_pass = status in (408, 409, 429) or status >= 500
    return ModelError(
        message,
        is_transient=may_pass and "insufficient_quota" not in codes,
        retry_after=_retry_after(headers),
    )


def stream_error(body: object) -> ModelError:
    """An error that comes as an event, after the status has said that all is well."""
    said, codes = _read(body)
    is_too_long = bool(_TOO_LONG.search(f"{said} {codes}"))
    return ModelError(
        f"its reply ended in an error: {said}",
        is_transient=not is_too_long and not _LASTING.search(codes),
        is_too_long=is_too_long,
    )


def _read(body: object) -> tuple[str, str]:
    if isinstance(body, dict):
        body = body.get("error", body)
    if not isinstance(body, dict):
        return " ".join(str(body or "").split()), ""
    said = body.get("message") or body.get("detail") or body
    return " ".join(str(said).split()), f"{body.get('type')} {body.get('code')}"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0, date.timestamp() - time.time())
    return None
