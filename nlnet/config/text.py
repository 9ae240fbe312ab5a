"""Reads and writes field values as they are typed on a command line."""

import ast
import re
import warnings
from typing import Any

from nlnet.config.fields import Field

_WORDS = {"true": True, "false": False, "none": None}
_QUOTED_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*(?:,|$)""")


def parse_value(field: Field, text: str) -> Any:
    """Reads text as the field's type. What cannot be read stays text, for the check to refuse."""
    if text == "None" and field.default is None:
        return None
    if text in field.words:
        return text
    if field.many or (field.pair and "," in text):
        return tuple(_parse_item(field, item) for item in _split_list(text))
    return _parse_item(field, text)


def format_value(value: Any) -> str:
    """Returns the text that `parse_value` reads as this value."""
    if not isinstance(value, tuple):
        return str(value)
    items = [str(item) for item in value]
    plain = ",".join(items)
    return plain if _split_list(plain) == items else repr(items)


def _parse_item(field: Field, text: str) -> Any:
    if field.kind is str:
        return text
    return _WORDS[text.lower()] if text.lower() in _WORDS else _literal(text)


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Most text is not meant as Python.
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _split_list(text: str) -> list[str]:
    """Splits `a,b`, `(a,b)` or `['a', 'b']`. Commas in an item's quotes or brackets stay."""
    text = text.strip()
    literal = _literal(text)
    if isinstance(literal, list | tuple) and all(isinstance(item, str) for item in literal):
        return list(literal)
    if text[:1] + text[-1:] in ("()", "[]") and _closing_bracket(text, 0) in (0, len(text) - 1):
        text = text[1:-1]
    items, start = [], 0
    while start < len(text):
        if quoted := _QUOTED_ITEM.match(text, start):
            items.append(quoted[1] or quoted[2])
            start = quoted.end()
            continue
        end = start
        while end < len(text) and text[end] != ",":
            end = _closing_bracket(text, end) + 1
        items.append(text[start:end].strip())
        start = end + 1
    return [item for item in items if item]


def _closing_bracket(text: str, start: int) -> int:
    """Returns where the bracket at `start` closes, or `start` if there is none or it stays open."""
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] in "([") - (text[index] in ")]")  # Either kind, as in "[0, 5)".
        if depth <= 0:
            return index
    return start
