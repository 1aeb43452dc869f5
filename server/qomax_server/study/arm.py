"""An arm's definition: its constant parameters and its search space."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.samplers.arm_sampler import ArmSampler
from qomax_server.samplers.domains import format_key
from qomax_server.samplers.space import Categorical, Parameter, Params, SearchSpace
from qomax_server.study import limits
from qomax_server.study.limits import quote

_space_by_json: WeakValueDictionary[str, SearchSpace] = WeakValueDictionary()


class Arm(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    name: str
    params: str = ""
    """The constants, as JSON text, or empty. With a space, it is an object."""
    space: str = ""
    """A JSON object of parameter definitions, or empty if the arm has no search space."""
    original: Arm | None = None
    """The definition before the first change of the search space."""

    @property
    def default_params(self) -> str:
        """The parameters of a trial that stores none."""
        return (self.original or self).params

    def get_search_space(self) -> SearchSpace:
        return _parse_search_space(self.space or "{}")

    def create_sampler(self) -> ArmSampler:
        return ArmSampler(self.get_search_space(), self.estimate_trial_params_bytes())

    def get_constants(self) -> dict[str, Any]:
        constants = json.loads(self.params or "{}")
        if not isinstance(constants, dict):
            raise InvalidArgument(
                f"params: must be a JSON object to combine with a search space, "
                f"not {quote(self.params)}"
            )
        return constants

    def encode_trial_params(
        self, space: SearchSpace, configurations: Sequence[Params]
    ) -> list[str]:
        """Return each configuration, in declaration order after the constants, as JSON text."""
        constants = self.get_constants()
        names = space.parameters
        return [
            encode_json(constants | {name: params[name] for name in names if name in params})
            for params in configurations
        ]

    def estimate_trial_params_bytes(self) -> int:
        """Return an upper bound on the size of one trial's sampled parameters and constants."""
        return len(self.params.encode()) + self.get_search_space().max_json_bytes

    def find_difference(self, requested: Arm) -> str | None:
        """Describe how `requested` differs, unless it is the current or the original definition."""
        if requested == self or (self.original and not self.original.find_difference(requested)):
            return None
        if _normalize_json(self.params) != _normalize_json(requested.params):
            return f"the params {quote(self.params)}"
        stored_parameters = _normalize_space(self)
        requested_parameters = _normalize_space(requested)
        for name in stored_parameters | requested_parameters:
            if name not in stored_parameters:
                return f"no parameter {quote(name)}"
            if stored_parameters[name] != requested_parameters.get(name):
                return f"the parameter {quote(name)} = {self.get_search_space().parameters[name]}"
        return None


def encode_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def validate_total_size(field: str, arms: Sequence[Arm]) -> None:
    limits.validate_at_most(field, len(arms), limits.MAX_ARM_COUNT, "arms")
    size = sum(len(f"{arm.name}{arm.params}{arm.space}".encode()) for arm in arms)
    limits.validate_at_most(field, size, limits.MAX_ARMS_BYTES, "bytes of names and parameters")


def validate_arms(field: str, arms: Sequence[Arm]) -> None:
    validate_total_size(field, arms)
    names = set()
    for arm in arms:
        limits.validate_name(field, arm.name)
        if arm.name in names:
            raise InvalidArgument(f"{field}: {quote(arm.name)} is repeated")
        names.add(arm.name)
        if arm.params:
            limits.parse_json(f"{field}: params of {quote(arm.name)}", arm.params)
        if arm.space:
            with prefix_errors_with_arm(field, arm.name):
                _validate_space(arm)


@contextmanager
def prefix_errors_with_arm(field: str, arm_name: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{field}: arm {quote(arm_name)}, {error}") from None


def _validate_space(arm: Arm) -> None:
    constants = arm.get_constants()
    for name, parameter in arm.get_search_space().parameters.items():
        limits.validate_name("parameter", name)
        if name in constants:
            raise InvalidArgument(
                f"parameter {quote(name)}: is also the constant {constants[name]!r:.80}"
            )
        if isinstance(parameter, Categorical):
            _validate_storable_choices(name, parameter)
    size = arm.estimate_trial_params_bytes()
    limits.validate_at_most("params", size, limits.MAX_TRIAL_PARAMS_BYTES, "bytes per trial")


def _validate_storable_choices(name: str, parameter: Categorical) -> None:
    """Reject the JSON values that MessagePack, the format of a sampler's state, cannot encode."""
    for choice in parameter.choices:
        try:
            msgspec.msgpack.encode(choice)
        except OverflowError, UnicodeEncodeError:
            raise InvalidArgument(
                f"parameter {quote(name)}: choice {choice!a:.80} contains an integer "
                "of more than 64 bits or an unpaired surrogate"
            ) from None


@functools.lru_cache(maxsize=128)
def _parse_search_space(space_json: str) -> SearchSpace:
    """Return a shared instance. Beyond the LRU cache, it is reused as long as it is referenced."""
    if (space := _space_by_json.get(space_json)) is None:
        parameters = msgspec.convert(json.loads(space_json), dict[str, Parameter])
        space = _space_by_json[space_json] = SearchSpace(parameters)
    return space


def _normalize_json(text: str) -> str:
    return json.dumps(json.loads(text or "{}"), sort_keys=True)


def _normalize_space(arm: Arm) -> dict[str, dict[str, Any]]:
    """Return comparable definitions. Order is ignored: each worker may iterate over a set."""
    definitions = {}
    for name, parameter in arm.get_search_space().parameters.items():
        fields = msgspec.structs.asdict(parameter)
        fields["type"] = type(parameter)
        fields["choices"] = set(map(format_key, fields.get("choices", ())))
        fields["when"] = {key: set(map(format_key, v)) for key, v in parameter.when.items()}
        definitions[name] = fields
    return definitions
