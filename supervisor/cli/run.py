"""Importing this module hides the function `cli.run`, so it passes calls on to that.

It is needed only while `cli.MODULES` names it, and not `agent`, as the home of `run`.
"""

import sys
from types import ModuleType

from supervisor.cli import run as _hidden
from supervisor.cli.agent import run

__all__ = ["run"]


class _Callable(ModuleType):
    __call__ = staticmethod(_hidden)


sys.modules[__name__].__class__ = _Callable
