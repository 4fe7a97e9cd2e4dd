"""For tests that drive bundled plugins with a scripted model."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import tomlkit

from supervisor.agent import Agent, ScriptedModel
from supervisor.kit import plugsup
from tests.support.crashing import kill_and_await_restart
from tests.support.workbench import PROJECT, write


def configure(bench, **entries):
    write(bench.state / "config.toml", tomlkit.dumps({"plugins": entries}))


def load_module(plugin, name):
    """Run one of a plugin's files in this process, and return its globals as attributes."""
    with patch.dict(sys.modules, plugsup=plugsup):
        path = PROJECT / "plugins" / plugin / "dev.plugsup" / f"{name}.py"
        return SimpleNamespace(**runpy.run_path(str(path)))


async def play(kernel, steps, prompt="Go.", *, resume=None, commands=None, **options):
    """Run an agent on a scripted model. Return the result, and the requests that the model got."""
    model = ScriptedModel(steps)
    result = await Agent(kernel, model, **options).run(prompt, resume=resume, commands=commands)
    return result, model.requests


def killing(kernel, plugin, step):
    """A script step that first kills the plugin's process, and waits for the next one."""

    async def take(request):
        await kill_and_await_restart(kernel, plugin)
        return step

    return take


def spawn(task="Help.", **arguments):
    return "spawn_subagent", {"task": task, **arguments}


def results(result):
    return [message.text for message in result.messages if message.role == "tool"]


def messages_from(plugin, result):
    return [message.text for message in result.messages if message.source == plugin]


def tools(request):
    return {tool["name"] for tool in request.tools}
