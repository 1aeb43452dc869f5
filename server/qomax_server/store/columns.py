"""Transpose the rows of a bulk write, so that a value that all rows share is sent once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from qomax_server.store.base import Row


class Columns(NamedTuple):
    """Both are by column name."""

    varying: dict[str, Sequence[Any]]
    constants: dict[str, Any]

    @property
    def names(self) -> str:
        return ", ".join([*self.varying, *self.constants])


def split_columns(names: str, rows: Sequence[Row]) -> Columns:
    """Split at least one row, whose columns are the comma-separated `names`."""
    columns = Columns({}, {})
    for name, values in zip(names.split(", "), zip(*rows, strict=True), strict=True):
        first = values[0]
        is_signed_zero = type(first) is float and not first  # 0.0 equals -0.0.
        if first == values[-1] and not is_signed_zero and values.count(first) == len(values):
            columns.constants[name] = first
        else:
            columns.varying[name] = values
    return columns
