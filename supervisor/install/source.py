"""What the user named, checked, and in the one spelling that is recorded."""

import ipaddress
import os
import re
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from attrs import evolve, field, frozen

from supervisor.bundle import is_public_address
from supervisor.durable import name_digest
from supervisor.egress.dialer import system_resolve
from supervisor.egress.hosts import is_localhost, parse_host
from supervisor.store.installed import InstallError

_ARCHIVE = re.compile(r"\.(zip|tgz|tbz2?|txz|tar(\.\w+)?)$", re.I)
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# No part begins with a dash, which ssh would take for an option.
_HOST = r"(?P<host>[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])"
_URL = re.compile(rf"(https?|ssh)://(\w[^/@?#]*@)?{_HOST}(:\d{{1,5}})?/[^-].*")
# Not USER:PASSWORD@HOST/PATH, which is a URL that lacks its scheme.
_SCP = re.compile(rf"(\w[\w.-]*@)?{_HOST}:(?!//|[^/]*@)[^-:].*")
# git decodes an ssh URL before it splits it, and looks for a host in brackets anywhere. What a
# stranger writes is kept to what every parser reads alike.
_PLAIN = re.compile(rf"(https://|(ssh://)?([\w.-]+@)?){_HOST}[:/][\w./~+:-]([\w./~+:-]|%20)*")
_WEB_PAGE = re.compile(r"(https://[^/]+/[^/]+/[^/]+?)(?:/-)?/tree/([^/]+)/?(.*)")
_REF = re.compile(r"\w[\w./@+-]{0,254}")
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
# In place of a query, which may be a credential and may as well be what selects the file.
HIDDEN_QUERY = "?hidden-"


@frozen
class InstallSource:
    """`text` is its identity. The ref is no part of that, so that an update can change it."""

    kind: str
    # A real path, or a URL without its credentials.
    location: str
    subdir: str = ""
    # Its entry in the marketplace at `location`.
    plugin: str = ""
    ref: str | None = None
    # The URL as it was typed. It is used for this fetch, and is neither kept nor shown.
    private: str = field(default="", repr=False)
    # Whether a marketplace named it, and not the user.
    is_listed: bool = False
    # Whether its host is one that the user never named, and so must have a public address.
    is_strange: bool = False

    @property
    def text(self) -> str:
        parts = {"subdir": self.subdir, "plugin": self.plugin}
        within = urlencode({key: value for key, value in parts.items() if value}, safe="/")
        location = self.location.replace("%", "%25").replace("#", "%23")
        return f"{self.kind}:{location}" + f"#{within}" * bool(within)

    @property
    def name(self) -> str:
        """For a plugin whose manifest gives none."""
        last = re.split("[/:]", self.location.partition(HIDDEN_QUERY)[0])[-1]
        return os.path.basename(self.subdir) or _ARCHIVE.sub("", last).removesuffix(".git")

    @property
    def url(self) -> str:
        return self.private or self.location

    @property
    def is_local(self) -> bool:
        return self.location.startswith(("/", "file://"))

    @property
    def host(self) -> str:
        found = _URL.fullmatch(self.location) or _SCP.fullmatch(self.location)
        return found["host"].strip("[]").lower() if found and not self.is_local else ""

    def masked(self, text: str) -> str:
        """For what git or a server said. It covers the credentials of a proxy too."""
        text = _USERINFO.sub("", text)
        if self.private:
            parts = urlsplit(self.private)
            for secret in filter(None, (parts.query, parts.password or parts.username)):
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text


def recorded_source(text: str, ref: str | None) -> InstallSource:
    kind, _, rest = text.partition(":")
    location, _, within = rest.partition("#")
    parts = dict(parse_qsl(within))
    source = InstallSource(
        kind, unquote(location), parts.get("subdir", ""), parts.get("plugin", "")
    )
    return _with_ref(source, ref)


def parse_source(text: str, ref: str | None = None, subdir: str | None = None) -> InstallSource:
    """A path or a URL, which may end in #REF or #REF:SUBDIR."""
    if not os.path.lexists(text):
        text, _, fragment = text.partition("#")
        in_url = fragment.partition(":")[::2]
        if (page := _WEB_PAGE.fullmatch(text)) and not _ARCHIVE.search(text):
            text, in_url = page[1], (unquote(page[2]), unquote(page[3]))
        ref, subdir = ref or in_url[0], subdir or in_url[1]
    subdir = _subdir(subdir or "")
    if text.startswith("file://") and not os.path.lexists(text):
        source = _local(unquote(text.removeprefix("file://")), is_git=True)
    elif os.path.lexists(text) or not (_SCHEME.match(text) or "::" in text or _SCP.fullmatch(text)):
        source = _local(text, is_git=bool(ref))
    else:
        source = _remote(text.removeprefix("git+"))
    return _with_ref(evolve(source, subdir=subdir), ref)


def marketplace_source(
    url: str, ref: str | None, subdir: str, marketplace: InstallSource
) -> InstallSource:
    """Where a marketplace points. It has no say on what is reached on this machine or network."""
    source = _remote(url)
    if url.startswith("http://") or source.kind != "git":
        raise InstallError("a marketplace may only name git repositories, over https or ssh")
    if not _PLAIN.fullmatch(url):
        raise InstallError("the marketplace names a URL that is not plain. Ask its author")
    is_strange = source.host != marketplace.host
    if is_strange and _is_inner(source.host):
        raise private_address_error(source.host)
    source = evolve(source, subdir=_subdir(subdir), is_listed=True, is_strange=is_strange)
    return _with_ref(source, ref)


def private_address_error(host: str) -> InstallError:
    message = f"the marketplace leads to {host}, which is a private address"
    return InstallError(f"{message}. If you mean that, install from there")


def _local(path: str, is_git: bool) -> InstallSource:
    real = os.path.realpath(path)
    if not (path and os.path.exists(real)):
        shown = "that" if "@" in path else path  # It may be a mistyped URL, with a password.
        raise InstallError(f"{shown} does not exist. Name a folder, an archive or a git URL")
    if not real.isprintable():
        raise InstallError(f"the path {real} is not plain text. Rename it")
    if not os.path.isdir(real):
        return InstallSource("archive", real)
    is_bare = all(os.path.exists(f"{real}/{each}") for each in ("HEAD", "objects", "refs"))
    return (
        InstallSource("git", f"file://{quote(real)}")
        if is_git or is_bare
        else InstallSource("folder", real)
    )


def _remote(url: str) -> InstallSource:
    is_url = _URL.fullmatch(url)
    if not ((is_url or _SCP.fullmatch(url)) and url.isprintable() and len(url) <= 4096):
        raise InstallError(
            "that URL is not usable. Use https://, ssh://, USER@HOST:PATH or file://"
        )
    if not is_url:
        return InstallSource("git", url.rstrip("/"))
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InstallError("that URL is malformed. Percent-encode its password") from None
    # Over ssh the name is an account such as `git`; over https it is often the token itself.
    user = f"{parts.username}@" if parts.scheme == "ssh" and parts.username else ""
    host = parts.netloc.rpartition("@")[2].lower()
    location = f"{parts.scheme}://{user}{host}{parts.path.rstrip('/')}"
    location += f"{HIDDEN_QUERY}{name_digest(parts.query)}" * bool(parts.query)
    kind = "archive" if parts.scheme != "ssh" and _ARCHIVE.search(parts.path) else "git"
    has_secret = parts.query or parts.password or (parts.username and not user)
    source = InstallSource(kind, location, private=url if has_secret else "")
    if parts.scheme == "http" and source.host not in ("localhost", "127.0.0.1", "::1"):
        raise InstallError("anyone on the way can change what comes over http://. Use https://")
    return source


def _with_ref(source: InstallSource, ref: str | None) -> InstallSource:
    if ref and source.kind != "git":
        raise InstallError(f"only a git repository has refs, and {source.location} is none")
    if ref and (not _REF.fullmatch(ref) or ".." in ref):
        raise InstallError(f"{ref[:80]!r} is no branch, tag or commit")
    return evolve(source, ref=ref or None)


def _subdir(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise InstallError(f'the subfolder {path[:200]!r} must be relative, and without ".."')
    return "/".join(step for step in path.split("/") if step not in ("", "."))


def _is_inner(text: str) -> bool:
    try:
        host = parse_host(text)
        found = system_resolve(host) if isinstance(host, str) else [str(host)]
    except ValueError:
        return True  # Such as 2130706433 and 0x7f.1, which resolvers read as addresses.
    except OSError:
        found = []  # It may be a name that only the proxy, or ssh's config, knows.
    return is_localhost(host) or not all(
        is_public_address(ipaddress.ip_address(each)) for each in found
    )
