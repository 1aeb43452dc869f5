"""An arm's search space. A configuration is a dict of its active parameters' values."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from hashlib import blake2b, shake_128
from struct import unpack
from typing import Any

from qomax_server.errors import InvalidArgument
from qomax_server.samplers.conditions import (
    Axis,
    Conditions,
    add_ancestor_conditions,
    create_axes,
    intersect_conditions,
)
from qomax_server.samplers.domains import Choices, Interval, format_key
from qomax_server.samplers.enumeration import Enumeration
from qomax_server.samplers.parameters import Categorical, Float, Int, Parameter

__all__ = ["Categorical", "Float", "Int", "Parameter", "Params", "SearchSpace"]

type Params = dict[str, Any]

MAX_PARAMETER_COUNT = 256
_MAX_NUMBER_LENGTH = 24


class SearchSpace:
    """An immutable, validated set of parameters. Construct it once and reuse it.

    Attributes:
        parameters: The definitions, by name.
        axes: The validated parameters, each parent before its children.
        dimension: The number of parameters that have more than one value.

    Raises:
        InvalidArgument: A definition is invalid. The message names the parameter and the value.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        if len(parameters) > MAX_PARAMETER_COUNT:
            raise InvalidArgument(
                f"space: {len(parameters):,} parameters exceed the limit of {MAX_PARAMETER_COUNT}"
            )
        if "" in parameters:
            raise InvalidArgument("parameter '': the name is empty")
        self.parameters = dict(parameters)
        self.axes = create_axes(parameters)
        self.dimension = sum(axis.domain.count > 1 for axis in self.axes)
        self._index_by_name = {axis.name: index for index, axis in enumerate(self.axes)}
        self._intervals = [
            (name, domain) for name, domain, _ in self.axes if isinstance(domain, Interval)
        ]

    @property
    def size(self) -> float:
        """The number of configurations as an int, or inf.

        It is also inf if the conditions interlock too densely to be counted.
        """
        return self._enumeration.size

    @cached_property
    def max_json_bytes(self) -> int:
        """An upper bound on the size of a configuration as compact JSON."""
        encode = json.JSONEncoder(separators=(",", ":")).encode
        size = 2
        for name, parameter in self.parameters.items():
            size += len(encode(name)) + 2
            if isinstance(parameter, Categorical):
                size += max(len(encode(choice)) for choice in parameter.choices)
            else:
                size += _MAX_NUMBER_LENGTH
        return size

    def validate_partial(self, params: Mapping[str, Any]) -> Params:
        """Return `params` with canonical values, if some configuration includes them all.

        Raises:
            InvalidArgument: A name is unknown, a value is out of range, or the values cannot be
                active together.
        """
        validated = {}
        for name, value in sorted(params.items()):
            if name not in self._index_by_name:
                raise InvalidArgument(
                    f"parameter {name!r}: has value {value!r}, but is not in the search space"
                )
            try:
                validated[name] = self.axes[self._index_by_name[name]].domain.project(value)
            except ValueError as error:
                raise InvalidArgument(f"parameter {name!r}: value {value!r} {error}") from None
        self._find_required_choices(validated)
        return validated

    def project(self, params: Mapping[str, Any]) -> Params | None:
        """Return the configuration in `params`, ignoring unknown and inactive parameters.

        Return None if an active parameter is missing or out of range.
        """
        projected: Params = {}
        for axis in self.axes:
            if not axis.conditions or self._is_active(axis, projected):
                try:
                    projected[axis.name] = axis.domain.project(params[axis.name])
                except KeyError, ValueError:
                    return None
        return projected

    def contains(self, params: Mapping[str, Any]) -> bool:
        """Return whether `project` finds a configuration in `params`."""
        return self.project(params) is not None

    def sample(self, seed: int, fixed: Mapping[str, Any] | None = None) -> Params:
        """Return a configuration that includes `fixed`, with the other values drawn uniformly.

        Raises:
            InvalidArgument: `validate_partial` rejects `fixed`.
        """
        fixed = self.validate_partial(fixed) if fixed else {}
        required = self._find_required_choices(fixed)
        digest = shake_128(b"%d" % seed).digest(8 * len(self.axes))
        params: Params = {}
        for index, bits in enumerate(unpack(f"<{len(self.axes)}Q", digest)):
            name, domain, conditions = axis = self.axes[index]
            if name in fixed:
                params[name] = fixed[name]
            elif index in required and isinstance(domain, Choices):
                params[name] = domain.get_value(
                    sorted(required[index])[bits % len(required[index])]
                )
            elif not conditions or self._is_active(axis, params):
                params[name] = domain.decode(bits / 2**64)
        return params

    def iterate_configurations(self, start: int = 0) -> Iterator[Params]:
        """Yield the configurations in a fixed order from rank `start`, or none if `size` is inf."""
        if self.size < math.inf:
            yield from map(self._enumeration.get_configuration, range(start, int(self.size)))

    def get_fingerprint(self, params: Mapping[str, Any]) -> int | None:
        """Return a signed 64-bit hash of a configuration from `project`, `sample` or a sampler.

        It depends only on the names and the values, so it survives a change of the space. Return
        None if a continuous value is strictly inside its range, and so does not recur by chance.
        """
        for name, interval in self._intervals:
            if name in params and interval.low < params[name] < interval.high:
                return None
        text = ",".join([f"{name!a}:{format_key(params[name])}" for name in sorted(params)])
        return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)

    @cached_property
    def _enumeration(self) -> Enumeration:
        return Enumeration(self.axes)

    def _is_active(self, axis: Axis, params: Params) -> bool:
        for index, choices in axis.conditions.items():
            name, domain, _ = self.axes[index]
            assert isinstance(domain, Choices)
            if name not in params or domain.get_index(params[name]) not in choices:
                return False
        return True

    def _find_required_choices(self, fixed: Params) -> Conditions:
        """Return the choices of each categorical axis under which all of `fixed` is active."""
        required: Conditions = {}
        for index in sorted(self._index_by_name[name] for name in fixed):
            name, domain, conditions = self.axes[index]
            intersect_conditions(required, add_ancestor_conditions(self.axes, conditions))
            if isinstance(domain, Choices):
                intersect_conditions(required, {index: frozenset([domain.get_index(fixed[name])])})
            if not all(required.values()):
                raise InvalidArgument(
                    f"parameter {name!r}: has value {fixed[name]!r}, but its condition "
                    f"{self.parameters[name].when!r} cannot hold with the other given values"
                )
        return required
