"""The user's mirrors, logins, proxies and CAs, set up anew in the home of a fetch.

Only such settings are carried over. The others could turn scripts on, or install elsewhere.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from attrs import define, field

from supervisor.packages.job_runner import JobRunner, PreparationError

_PROXY = re.compile(r"(https?|all|no)_proxy", re.I)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
CONFIDENTIAL = re.compile(r"auth|password|token", re.I)


@define
class Mirrors:
    """What a fetch is given, besides the files in its home."""

    shop: JobRunner
    env: dict[str, str] = field(repr=False)
    # Certificates, and indexes that are folders.
    readable: list[str] = field(factory=list)
    secrets: list[str] = field(factory=list, repr=False)

    def mask(self, text: str) -> str:
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return _LOGIN.sub("***", text)

    def read(self, path: str) -> str:
        """One of the user's config files. Empty if there is none."""
        if not os.path.isfile(path):
            return ""
        try:
            return Path(self._users_own(path)).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise PreparationError(f"{path} is not UTF-8. Save it as that") from None

    def show(self, place: str, folder: str = "/") -> str:
        """A URL as it is, or a path, which the fetch may then read."""
        if "://" in place and not place.startswith("file://"):
            return place
        path = unquote(urlsplit(place).path) if "://" in place else self._expand(place)
        path = os.path.normpath(os.path.join(folder, path))
        # The pages of an index on disk link to files that lie beside it.
        beside = ("files", "packages") if os.path.basename(path) == "simple" else ()
        shown = [path, *(os.path.join(os.path.dirname(path), name) for name in beside)]
        self.readable += map(self._users_own, shown)
        return path

    def _expand(self, path: str) -> str:
        return self.shop.toolchains.home + path[1:] if path.startswith("~/") else path

    def _users_own(self, path: str) -> str:
        if self.shop.toolchains.is_reached_through_controlled(path):
            raise PreparationError(
                f"{path} sets up your mirrors, and a plugin may write it. Move it"
            )
        return path


def mirrors_with_proxies(shop: JobRunner) -> Mirrors:
    """With the proxy variables, which both managers read."""
    return Mirrors(shop, {key: v for key, v in shop.environ.items() if _PROXY.fullmatch(key) and v})
