"""Frontmatter with its scalars typed by YAML 1.2's core schema, as other hosts read it."""

import math
import re
from typing import Any

import yaml

_WORDS = {
    spelling: value
    for word, value in {"null": None, "~": None, "": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}|(?P<based>0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]{1,100}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def typed_frontmatter(text: str) -> dict[str, Any]:
    """Only for text that `parse_frontmatter` has accepted, which bounds its depth and aliases."""
    try:
        root = yaml.compose(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError:  # An anchor that is defined twice.
        return {}
    fields: dict[str, Any] = _value(root) if root else {}
    return fields


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _value(member) for key, member in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_value(member) for member in node.value]
    text = node.value
    if getattr(node, "style", None):
        return text
    if integer := _INTEGER.fullmatch(text):
        return int(text, 0 if integer["based"] else 10)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text, text)
