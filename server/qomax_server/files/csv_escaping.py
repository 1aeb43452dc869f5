"""Escape CSV text that a spreadsheet would parse as a formula, a number, a date or a boolean."""

import re

# A spreadsheet configured for another delimiter splits a cell at these characters.
_CELL_START = r"(?:\A|(?<=[;\t\r\n]))"
_FORMULA = r"""[ "]*[-=+@'\N{FULLWIDTH EQUALS SIGN}]"""
_LITERAL = r"\s|[ $(.]*\d[-+\d .,:/%)e]*\Z|(?:true|false)\Z"
_ESCAPE_POSITION = re.compile(rf"{_CELL_START}(?={_FORMULA})|\A(?={_LITERAL})", re.IGNORECASE)
_ESCAPE_CHARACTER = re.compile(rf"{_CELL_START}'(?={_FORMULA})|\A'(?={_LITERAL})", re.IGNORECASE)


def escape_formula(text: str) -> str:
    """Insert an apostrophe before each formula or literal in `text`."""
    return _ESCAPE_POSITION.sub("'", text)


def unescape_formula(text: str) -> str:
    """Remove the apostrophes that `escape_formula` inserts."""
    return _ESCAPE_CHARACTER.sub("", text) if "'" in text else text
