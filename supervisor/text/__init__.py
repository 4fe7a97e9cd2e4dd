"""Guards for text that someone else wrote. Pure, and knows nothing of plugins."""

from supervisor.text.nesting import Nesting
from supervisor.text.printable import printable
from supervisor.text.values import has_more_values

__all__ = ["Nesting", "has_more_values", "printable"]
