"""Sizes as people write them. Every unit is a power of 1024."""

import re

from supervisor.settings import GIB, KIB, MIB

_UNITS = {"T": 1 << 40, "G": GIB, "M": MIB, "K": KIB}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|B)", re.ASCII)


def parse_size(text: str) -> int:
    """Read a size such as "512M", or raise ValueError.

    A unit is required: a bare 512 is far more likely to mean megabytes than bytes.
    """
    match = _SIZE.fullmatch(text.strip().upper())
    size = int(float(match[1]) * _UNITS.get(match[2], 1)) if match else 0
    if not 0 < size < 1 << 63:
        raise ValueError(f'{text!r} is not a size: write a number above 0 and a unit, like "512M"')
    return size


def format_size(size: int) -> str:
    for letter, unit in _UNITS.items():
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + letter
    return f"{size}B"
