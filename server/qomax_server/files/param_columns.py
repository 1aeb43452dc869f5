"""Find the values of an arm's search space in the columns and the metadata of a result row."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import qomax
from qomax.space import Parameter
from qomax_server.files.cell_parsing import (
    infer_value,
    is_empty_cell,
    parse_exact_number,
    parse_literal,
)
from qomax_server.files.layout import PARAM_PREFIXES
from qomax_server.files.reader import ResultRow
from qomax_server.files.search_space import build_search_space
from qomax_server.files.table import casefold_name


class ParamColumns:
    """Maps the parameters of one arm to the columns of one file."""

    def __init__(
        self, arm: qomax.ArmStatus, column_names: Collection[str], decimal_separator: str
    ) -> None:
        self._space = build_search_space(arm.space)
        self._constants: dict[str, Any] = arm.params
        # A row may have its own value for a constant.
        self._parameters: dict[str, Parameter] = {
            name: qomax.Categorical([value]) for name, value in arm.params.items()
        } | arm.space
        self._columns_by_name = _match_columns(self._parameters, column_names)
        self._decimal_separator = decimal_separator

    def extract_params(
        self, given_params: Any, fields: dict[str, Any], metadata: dict[str, Any]
    ) -> Any:
        """Return the row's parameters, and remove the columns that supplied them from `fields`.

        `given_params`, the row's `params` cell, is extended only if that makes it fit the space.
        """
        if not isinstance(given_params, dict):
            return given_params
        if (configuration := self._space.project(given_params)) is not None:
            # pandas converts an integer column with an empty cell to floats.
            constants = {k: v for k, v in self._constants.items() if given_params.get(k, ...) == v}
            # An integer choice stays one: for scikit-learn's `max_features`, 1 differs from 1.0.
            integers = {
                name: value
                for name, value in given_params.items()
                if type(value) is int and isinstance(self._parameters.get(name), qomax.Categorical)
            }
            return given_params | constants | configuration | integers
        values, column_by_name = self._find_values(fields, metadata)
        values |= given_params
        if (configuration := self._space.project(values)) is not None:
            # Inactive parameters are omitted, and the others get their canonical values.
            values = {k: v for k, v in values.items() if k not in self._space.parameters}
            values |= configuration
        elif given_params or not values.keys() & self._space.parameters.keys():
            return given_params
        for name in (values.keys() & column_by_name.keys()) - given_params.keys():
            fields.pop(column_by_name[name], None)
        return self._constants | values

    def describe_mismatch(self, params: object) -> str | None:
        """Return why `params` does not fit the search space, or None if it does."""
        values = params if isinstance(params, dict) else {}
        if self._space.contains(values):
            return None
        active_values: dict[str, Any] = {}
        for axis in self._space.axes:
            when = self._space.parameters[axis.name].when
            if all(key in active_values and active_values[key] in when[key] for key in when):
                if axis.name not in values:
                    return f"parameter {axis.name!r} has no value"
                try:
                    active_values[axis.name] = axis.domain.project(values[axis.name])
                except ValueError as error:
                    return f"parameter {axis.name!r}: value {values[axis.name]!r:.80} {error}"
        return None

    def _find_values(
        self, fields: dict[str, Any], metadata: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the values by parameter name, and the columns of those found in `fields`."""
        nested_params = metadata.get("params")
        json_values = metadata | nested_params if isinstance(nested_params, dict) else metadata
        values = {}
        column_by_name = {}
        for name, parameter in self._parameters.items():
            columns = self._columns_by_name[name]
            if column := next((column for column in columns if column in fields), None):
                values[name] = parse_value(fields[column], parameter, self._decimal_separator)
                column_by_name[name] = column
            elif name in json_values:
                values[name] = parse_value(json_values[name], parameter)
            elif columns and isinstance(parameter, qomax.Categorical):
                # The readers omit empty cells, which is how pandas writes both of these choices.
                empty_choices = [choice for choice in parameter.choices if choice in (None, "")]
                if len(empty_choices) == 1:
                    values[name] = empty_choices[0]
        return values, column_by_name


class IntegerColumns:
    """Finds the integer parameters that pandas wrote as floats, because some cells are empty."""

    def __init__(self, decimal_separator: str) -> None:
        self._decimal_separator = decimal_separator
        self._sparse_names: set[str] = set()
        self._non_integer_names: set[str] = set()

    def add_row(self, row: ResultRow) -> None:
        for index in row.layout.param_name_by_index:
            name = row.layout.extra_names[index]
            if is_empty_cell(cell := row.cells[index]):
                self._sparse_names.add(name)
            elif name not in self._non_integer_names:
                value = infer_value(cell, self._decimal_separator) if type(cell) is str else cell
                if not (type(value) in (int, float) and value.is_integer()):
                    self._non_integer_names.add(name)

    def get_names(self) -> set[str]:
        return self._sparse_names - self._non_integer_names


def parse_value(value: Any, parameter: Parameter, decimal_separator: str = ".") -> Any:
    """Convert text to the type of `parameter`. Any other value, or invalid text, is unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    number = parse_exact_number(text, decimal_separator)
    if not isinstance(parameter, qomax.Categorical):
        return value if number is None else number
    choices = list(parameter.choices)
    if value in choices:
        return value
    if text in choices:
        return text
    literal = parse_literal(text) if number is None else number
    return literal if literal in choices or number is not None else value


def _match_columns(
    parameters: Mapping[str, Parameter], column_names: Collection[str]
) -> dict[str, list[str]]:
    """Return each parameter's columns. Letter case is ignored if the match is unambiguous."""
    columns_by_key: dict[str, list[str]] = {}
    for column in column_names:
        columns_by_key.setdefault(casefold_name(column), []).append(column)
    name_count_by_key = Counter(map(casefold_name, parameters))
    columns_by_name: dict[str, list[str]] = {name: [] for name in parameters}
    for name, columns in columns_by_name.items():
        for prefix in (*PARAM_PREFIXES, ""):
            matches = columns_by_key.get(casefold_name(prefix + name), [])
            if prefix + name in matches:
                columns.append(prefix + name)
            elif len(matches) == name_count_by_key[casefold_name(name)] == 1:
                columns += matches
    return columns_by_name
