"""Convert nested and wide rows to rows that have an arm column and a reward column."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from qomax_server.errors import InvalidArgument
from qomax_server.files.cell_parsing import is_empty_cell, parse_literal
from qomax_server.files.table import Columns, HeaderNotFound, TableRow, casefold_name

_MISSING = object()


def add_nested_columns(rows: Iterable[TableRow], paths: Sequence[str]) -> Iterator[TableRow]:
    """Append a column for each of `paths`, such as `config.model`, that is inside a cell.

    Raises:
        InvalidArgument: After the last row, if no row has one of the paths.
    """

    @lru_cache(maxsize=256)
    def plan_columns(columns: Columns) -> tuple[Columns, dict[str, int]]:
        keys = list(map(casefold_name, columns))
        index_by_path = {
            path: keys.index(parent)
            for path in paths
            if casefold_name(path) not in keys
            and (parent := casefold_name(path.partition(".")[0])) in keys
        }
        return (*columns, *index_by_path), index_by_path

    found_paths = set()
    parent_by_missing_path: dict[str, str] = {}
    for number, columns, cells in rows:
        new_columns, index_by_path = plan_columns(columns)
        nested_cells: list[Any] = []
        for path, index in index_by_path.items():
            is_text = type(cells[index]) is str
            parent = parse_literal(cells[index]) if is_text else cells[index]
            if (value := _find_value(parent, path.partition(".")[2])) is _MISSING:
                parent_by_missing_path.setdefault(path, f"{columns[index]!r} is {parent!r:.200}")
                value = None
            else:
                found_paths.add(path)
            nested_cells.append(("" if value is None else str(value)) if is_text else value)
        yield number, new_columns, cells + nested_cells
    for path, parent in parent_by_missing_path.items():
        if path not in found_paths:
            raise InvalidArgument(f"no row has {path!r}; in the first row, {parent}")


def _find_value(parent: Any, path: str) -> Any:
    """Return the value at `path` in `parent`, whose keys can also contain dots."""
    if isinstance(parent, dict):
        for key, value in parent.items():
            if casefold_name(key) == casefold_name(path):
                return value
        for key, value in parent.items():
            if path.startswith(f"{key}."):
                return _find_value(value, path[len(key) + 1 :])
    return _MISSING


def melt_wide_rows(
    rows: Iterable[TableRow], arms: Sequence[str], new_columns: Columns
) -> Iterator[TableRow]:
    """Yield a row for each non-empty cell in the columns `arms`.

    It has the other columns, and then `new_columns`: the arm and the cell.
    """

    @lru_cache(maxsize=256)
    def plan_columns(columns: Columns) -> tuple[Columns, list[int], list[int]]:
        arm_keys = set(map(casefold_name, arms))
        arm_indices = [i for i, name in enumerate(columns) if casefold_name(name) in arm_keys]
        other_indices = [i for i, name in enumerate(columns) if casefold_name(name) not in arm_keys]
        return (*(columns[i] for i in other_indices), *new_columns), arm_indices, other_indices

    found_keys = set()
    columns: Columns = ()
    for number, columns, cells in rows:
        melted_columns, arm_indices, other_indices = plan_columns(columns)
        other_cells = [cells[index] for index in other_indices]
        for index in arm_indices:
            found_keys.add(casefold_name(columns[index]))
            if not is_empty_cell(cells[index]):
                yield number, melted_columns, [*other_cells, columns[index], cells[index]]
    if len(found_keys) < len(arms):
        raise HeaderNotFound(arms, "the last row", columns)
