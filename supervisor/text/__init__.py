"""Guards for text that someone else wrote. Pure, and knows nothing of plugins."""

from supervisor.text.nesting import Nesting
from supervisor.text.printable import printable

__all__ = ["Nesting", "printable"]
