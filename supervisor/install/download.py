"""Fetch an archive, with the user's proxy, CA settings and ~/.netrc."""

import netrc
import ssl
from contextlib import suppress

import httpx2

from supervisor.install.budget import Budget
from supervisor.install.source import Source
from supervisor.store.installed import InstallError

MAX_REDIRECTS = 10
SILENCE_SECONDS = 60


def download(source: Source, path: str, budget: Budget) -> None:
    try:
        with httpx2.Client(timeout=min(SILENCE_SECONDS, budget.seconds)) as client:
            response = _answer(client, source, budget)
            with open(path, "xb") as file:
                # Raw, since nothing would bound what a Content-Encoding grows to.
                for piece in response.iter_raw():
                    budget.spend("Downloading", file.tell() + len(piece))
                    file.write(piece)
    except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError, ValueError, ImportError) as fault:
        why = source.masked(str(fault) or type(fault).__name__)
        raise InstallError(f"{source.location} cannot be fetched: {why}") from None


def _answer(client: httpx2.Client, source: Source, budget: Budget) -> httpx2.Response:
    request = client.build_request("GET", source.url, headers={"Accept-Encoding": "identity"})
    first, auth = request.url, None
    with suppress(OSError, netrc.NetrcParseError):
        auth = None if first.userinfo else httpx2.NetRCAuth()
    for _ in range(MAX_REDIRECTS):
        budget.spend("Downloading", 0)
        # httpx drops the credentials when a redirect leaves their origin.
        response = client.send(request, stream=True, auth=auth or httpx2.USE_CLIENT_DEFAULT)
        if response.status_code == 200:
            return response
        response.close()
        if response.next_request is None:
            raise ValueError(f"the server answers {response.status_code}")
        request, auth = response.next_request, None
        is_same = (request.url.scheme, request.url.netloc) == (first.scheme, first.netloc)
        if request.url.scheme != "https" and not is_same:
            raise ValueError("it redirects to a URL that is not https")
    raise ValueError(f"it redirects over {MAX_REDIRECTS} times")
