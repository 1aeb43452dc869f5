"""The `when` conditions of a search space: their validation and the order that they imply."""

from collections.abc import Mapping
from typing import NamedTuple

from qomax_server.errors import InvalidArgument
from qomax_server.samplers.domains import Choices, Domain
from qomax_server.samplers.parameters import Parameter, create_domain

type Conditions = dict[int, frozenset[int]]
"""By the index of a categorical axis, the indices of the choices that satisfy the condition."""


class Axis(NamedTuple):
    """A validated parameter."""

    name: str
    domain: Domain
    conditions: Conditions
    """On the parents. It is satisfied only by parents that are active themselves."""


def create_axes(parameters: Mapping[str, Parameter]) -> list[Axis]:
    """Validate `parameters`, and return them with each parent before its children.

    The order does not depend on that of `parameters`.

    Raises:
        InvalidArgument: A definition or a condition is invalid.
    """
    axes: list[Axis] = []
    index_by_name: dict[str, int] = {}
    for name in _sort_names(parameters):
        parameter = parameters[name]
        try:
            conditions = {
                index_by_name[parent]: _find_choice_indices(axes[index_by_name[parent]], values)
                for parent, values in parameter.when.items()
            }
            axes.append(Axis(name, create_domain(parameter), conditions))
        except ValueError as error:
            raise InvalidArgument(f"parameter {name!r}: {error}") from None
        index_by_name[name] = len(axes) - 1
        if conditions and not all(add_ancestor_conditions(axes, conditions).values()):
            raise InvalidArgument(
                f"parameter {name!r}: when {parameter.when!r} contradicts the conditions of "
                "its parents, so the parameter is never active"
            )
    return axes


def intersect_conditions(target: Conditions, other: Conditions) -> None:
    """Restrict `target` to the choices that also satisfy `other`."""
    for index, choices in other.items():
        target[index] = target[index] & choices if index in target else choices


def add_ancestor_conditions(axes: list[Axis], conditions: Conditions) -> Conditions:
    """Return `conditions` with those that make their axes active. An empty set is a conflict."""
    required = dict(conditions)
    for index in range(max(conditions, default=-1), -1, -1):
        if index in required:
            intersect_conditions(required, axes[index].conditions)
    return required


def _find_choice_indices(parent: Axis, values: list[object]) -> frozenset[int]:
    if not isinstance(parent.domain, Choices):
        raise ValueError(f"when refers to {parent.name!r}, which is not categorical")
    if not values:
        raise ValueError(f"when lists no value of {parent.name!r}")
    indices = set()
    for value in values:
        try:
            indices.add(parent.domain.get_index(value))
        except ValueError:
            raise ValueError(f"when value {value!r} is not a choice of {parent.name!r}") from None
    return frozenset(indices)


def _sort_names(parameters: Mapping[str, Parameter]) -> list[str]:
    """Sort topologically, depth first, so that few conditions are undecided at any index."""
    names = sorted(parameters, reverse=True)
    children: dict[str, list[str]] = {name: [] for name in names}
    for name in names:
        for parent in parameters[name].when:
            if parent not in children:
                raise InvalidArgument(f"parameter {name!r}: when refers to unknown {parent!r}")
            children[parent].append(name)
    parent_counts = {name: len(parameters[name].when) for name in names}
    stack = [name for name in names if not parent_counts[name]]
    ordered = []
    while stack:
        ordered.append(stack.pop())
        for child in children[ordered[-1]]:
            parent_counts[child] -= 1
            if not parent_counts[child]:
                stack.append(child)
    if blocked := [name for name in names if parent_counts[name]]:
        raise InvalidArgument(
            f"parameter {blocked[-1]!r}: when {parameters[blocked[-1]].when!r} leads to a cycle"
        )
    return ordered
