"""How installers lay out their programs: which folders a program needs besides its own file."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from supervisor.launch.view import JAVA_SETTINGS, PREFIX_PARTS, real_folders

_NIX_PACKAGE = re.compile(r"/(?:.*?/)??nix/store/[^/]+")
# Where nix-store is, if it is not on PATH.
NIX_PROGRAMS = ("/nix/var/nix/profiles/default/bin", "/run/current-system/sw/bin")


class RuntimeLayout(Struct, frozen=True):
    """A kind of installation that needs more than `bin`, `lib` and their like.

    It is known by its `marker`, and also needs `parts` and `settings`. All three are patterns.
    `variable` tells its programs where it is. `runtime` is a program on PATH that they need.
    """

    marker: str
    parts: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    variable: tuple[str, str] | None = None
    runtime: str | None = None


# The marker is beside the `bin` that holds the program, or else beside the program. It must be one
# that no project of the user's has by chance.
LAYOUTS = (
    RuntimeLayout(
        "lib/jrt-fs.jar",
        ("release", "jmods"),
        settings=tuple(f"conf/{part}" for part in JAVA_SETTINGS),
        variable=("JAVA_HOME", "{}"),
    ),
    RuntimeLayout("jre/lib/rt.jar", ("release", "jre"), variable=("JAVA_HOME", "{}")),
    RuntimeLayout("pkg/include/textflag.h", ("pkg", "src", "go.env", "VERSION")),
    RuntimeLayout(
        "host/fxr",
        ("host", "shared", "sdk", "sdk-manifests", "packs"),
        variable=("DOTNET_ROOT", "{}"),
    ),
    RuntimeLayout(".store", (".store",), runtime="dotnet"),  # dotnet tool install --global
    # gem install --user-install. The last colon stands for Ruby's own gems.
    RuntimeLayout(
        "specifications/*.gemspec",
        ("specifications", "gems", "extensions"),
        variable=("GEM_PATH", "{}:"),
    ),
    RuntimeLayout("lib/perl5/local/lib.pm", variable=("PERL5LIB", "{}/lib/perl5")),
    RuntimeLayout("bin/php", settings=("conf.d",)),  # PHP, as asdf and mise build it
    RuntimeLayout("chrome_100_percent.pak", (".",)),
    RuntimeLayout("headless_lib_data.pak", (".",)),
)

# All of its packages, since they load each other's libraries. Not their data in `var`.
_HOMEBREW_PARTS = (
    *PREFIX_PARTS,
    *("Cellar", "opt", "etc/ca-certificates", "etc/fonts", "etc/ld.so.cache"),
    *("etc/openssl*/cert.pem", "etc/openssl*/certs", "etc/openssl*/openssl.cnf"),
)
HOMEBREW = RuntimeLayout("Cellar", _HOMEBREW_PARTS, settings=("etc/php",))
_PLAYWRIGHT_BROWSERS = ("chromium*-[0-9]*", "firefox*-[0-9]*", "webkit*-[0-9]*", "ffmpeg*-[0-9]*")
_PUPPETEER_BROWSERS = ("chrom*/linux*-*", "firefox/linux*-*")


def homebrew_of(folder: str) -> str | None:
    """The prefix of the Homebrew that a real folder of programs belongs to."""
    prefix, is_in_cellar, _ = folder.partition("/Cellar/")
    if not is_in_cellar:
        prefix = os.path.dirname(folder)
    return prefix if os.path.isdir(f"{prefix}/Cellar") else None


def conda_environment_of(program: str) -> str | None:
    """The conda environment that a real path lies in. Its libraries are in the topmost `lib`."""
    prefix, is_below, _ = program.rpartition("/lib/")
    return prefix if is_below and os.path.isdir(f"{prefix}/conda-meta") else None


def nix_package_of(real: str) -> str | None:
    """The package of a Nix store that a real path lies in."""
    return match[0] if (match := _NIX_PACKAGE.match(real)) else None


def user_site_packages(user_base: str, python: str = "") -> list[str]:
    """Where `pip install --user` put the packages of the Python at this real path, or of any."""
    name = os.path.basename(python)
    version = name if re.fullmatch(r"python3\.\d+t?", name) else "python3.*"
    return real_folders(user_base, [f"lib/{version}/site-packages"])


def downloaded_browsers(environ: Mapping[str, str], home: str) -> dict[str, str]:
    """The browsers of Playwright and Puppeteer, by the name that each would have in a HOME.

    Their parent folders also hold profiles, with cookies.
    """
    cache = environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    playwright = environ.get("PLAYWRIGHT_BROWSERS_PATH") or f"{cache}/ms-playwright"
    puppeteer = environ.get("PUPPETEER_CACHE_DIR") or f"{home}/.cache/puppeteer"
    browsers = {}
    for name, folder, patterns in (
        (".cache/ms-playwright", playwright, _PLAYWRIGHT_BROWSERS),
        (".cache/puppeteer", puppeteer, _PUPPETEER_BROWSERS),
    ):
        if os.path.isabs(folder) and os.path.isdir(folder):
            for path in real_folders(folder, patterns):
                browsers[f"{name}/{os.path.relpath(path, folder)}"] = path
    return browsers


def version_stores(environ: Mapping[str, str], home: str) -> list[str]:
    """The real folders in which version managers keep the runtimes that they installed."""
    data = environ.get("XDG_DATA_HOME") or f"{home}/.local/share"
    stores = []
    for variable, default, folders in (
        ("PYENV_ROOT", f"{home}/.pyenv", ["versions"]),
        ("RBENV_ROOT", f"{home}/.rbenv", ["versions"]),
        ("NODENV_ROOT", f"{home}/.nodenv", ["versions"]),
        ("NVM_DIR", f"{home}/.nvm", ["versions/node"]),
        ("FNM_DIR", f"{data}/fnm", ["node-versions"]),
        ("VOLTA_HOME", f"{home}/.volta", ["tools/image/node"]),
        ("UV_PYTHON_INSTALL_DIR", f"{data}/uv/python", ["."]),
        ("MISE_DATA_DIR", f"{data}/mise", ["installs/node", "installs/python", "installs/ruby"]),
        ("ASDF_DATA_DIR", f"{home}/.asdf", ["installs/nodejs", "installs/python", "installs/ruby"]),
    ):
        root = environ.get(variable) or default
        stores += [os.path.realpath(f"{root}/{folder}") for folder in folders]
    return stores
