"""Guards for text that someone else wrote. Pure, and knows nothing of plugins."""

from supervisor.text.nesting import NestingMeter
from supervisor.text.printable import printable
from supervisor.text.value_count import has_more_values

__all__ = ["NestingMeter", "has_more_values", "printable"]
