"""Keep the Node that a client's entry chose, by a full path or by a PATH of its own.

People write such entries because a desktop client has only the system's Node on its PATH. plugsup
will have no better PATH when that client starts it.
"""

import os
import shutil

from msgspec.structs import replace

from supervisor.importer.values import BareServer, CannotImportError
from supervisor.launch.toolchain import Toolchains
from supervisor.launch.view import system_view

_NODE_PROGRAMS = ("node", "npx", "npm")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def with_own_node(server: BareServer, client_path: str, toolchains: Toolchains) -> BareServer:
    """Give the server a PATH that starts with the entry's Node, if plugsup might take another.

    `client_path` is the entry's PATH. Nothing that the entry names is run: a project may have
    written it.
    """
    command = os.path.expanduser(server.argv[0])
    name = os.path.basename(command)
    is_of_node = name in _NODE_PROGRAMS
    folders = [os.path.dirname(command)] if is_of_node and os.path.isabs(command) else []
    folders += filter(os.path.isabs, client_path.split(":"))
    if not (node := folders and shutil.which("node", path=":".join(folders))):
        return server
    folder = os.path.dirname(os.path.realpath(node))
    pinned = replace(server, env={**server.env, "PATH": f"{folder}:{_SYSTEM_PATH}"})
    if toolchains.is_stored_version(folder):
        is_beside = "/" not in command or os.path.dirname(command) == os.path.dirname(node)
        return replace(pinned, argv=(name, *server.argv[1:])) if is_beside else pinned
    our_folder, _ = toolchains.look_up("node") or ("", None)
    is_ours = our_folder and os.path.samefile(f"{our_folder}/node", node)
    if is_ours or not is_of_node or system_view().shows(folder):
        return server
    if name == "node" and os.path.basename(os.path.realpath(node)) == "node":
        return replace(pinned, argv=(os.path.realpath(node), *server.argv[1:]))
    raise CannotImportError(
        f"it runs on {node}, and plugsup would take another. "
        f"Put {os.path.dirname(node)} first on the PATH, now and wherever plugsup is started"
    )
