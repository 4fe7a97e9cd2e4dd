"""Give a fetch the user's mirrors, logins, proxies and certificates.

Only such settings are carried over. The others could turn scripts on, or install elsewhere.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from supervisor.packages.job_runner import JobRunner, PreparationError

_PROXY = re.compile(r"(https?|all|no)_proxy", re.I)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
CONFIDENTIAL = re.compile(r"auth|password|token", re.I)


class Mirrors:
    """What a fetch is given, besides the config files that are written to its home.

    env       Its variables. These begin as the user's proxies, which both managers read.
    readable  Certificates, and indexes that are folders.
    secrets   What `mask` hides in the fetch's output.
    """

    def __init__(self, runner: JobRunner) -> None:
        self.runner = runner
        self.env = variables_matching(_PROXY, runner.environ)
        self.readable: list[str] = []
        self.secrets: list[str] = []

    def mask(self, text: str) -> str:
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return _LOGIN.sub("***", text)

    def read(self, path: str) -> str:
        """Read one of the user's config files. A missing file counts as empty."""
        if not os.path.isfile(path):
            return ""
        try:
            return Path(self._check_uncontrolled(path)).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise PreparationError(f"{path} is not UTF-8. Save it as that") from None

    def expose(self, location: str, folder: str = "/") -> str:
        """Let the fetch read a local path, relative to `folder`, and return it as an absolute one.

        A remote URL is returned as it is.
        """
        if "://" in location and not location.startswith("file://"):
            return location
        path = unquote(urlsplit(location).path) if "://" in location else self._expand(location)
        path = os.path.normpath(os.path.join(folder, path))
        # The pages of an index on disk link to files that lie beside it.
        beside = ("files", "packages") if os.path.basename(path) == "simple" else ()
        exposed = [path, *(os.path.join(os.path.dirname(path), name) for name in beside)]
        self.readable += map(self._check_uncontrolled, exposed)
        return path

    def _expand(self, path: str) -> str:
        return self.runner.toolchains.home + path[1:] if path.startswith("~/") else path

    def _check_uncontrolled(self, path: str) -> str:
        if self.runner.toolchains.is_reached_through_controlled(path):
            message = f"{path} sets up your mirrors, and a plugin may write it. Move it"
            raise PreparationError(message)
        return path


def variables_matching(pattern: re.Pattern[str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if value and pattern.fullmatch(name)}
