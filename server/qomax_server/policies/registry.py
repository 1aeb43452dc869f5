"""Look up policies by name, and parse their options."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from qomax_server.errors import InvalidArgument
from qomax_server.policies.base import BasePolicy, Options, Policy
from qomax_server.policies.extreme_hunter import ExtremeETC, ExtremeHunter, HunterOptions
from qomax_server.policies.max_median import MaxMedian
from qomax_server.policies.max_ucb import MaxUCB, MaxUCBOptions
from qomax_server.policies.qomax_etc import ETCOptions, QoMaxETC
from qomax_server.policies.qomax_sda import QoMaxSDA, SDAOptions
from qomax_server.policies.rising_rank import RisingRank
from qomax_server.policies.round_robin import RoundRobin
from qomax_server.policies.stride import StrideOptions
from qomax_server.policies.tail_rank import TailRank
from qomax_server.policies.threshold_ascent import ThresholdAscent, ThresholdOptions


class RegistryEntry(NamedTuple):
    policy_type: type[BasePolicy]
    options_type: type[Options] = Options


POLICIES: frozendict[str, RegistryEntry] = frozendict(
    {
        "qomax-sda": RegistryEntry(QoMaxSDA, SDAOptions),
        "tail-rank": RegistryEntry(TailRank, StrideOptions),
        "rising-rank": RegistryEntry(RisingRank, StrideOptions),
        "qomax-etc": RegistryEntry(QoMaxETC, ETCOptions),
        "extreme-hunter": RegistryEntry(ExtremeHunter, HunterOptions),
        "extreme-etc": RegistryEntry(ExtremeETC),
        "max-median": RegistryEntry(MaxMedian),
        "threshold-ascent": RegistryEntry(ThresholdAscent, ThresholdOptions),
        "max-ucb": RegistryEntry(MaxUCB, MaxUCBOptions),
        "round-robin": RegistryEntry(RoundRobin),
    }
)


def parse_policy_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split a spec such as `qomax-sda:q=0.9,gamma=0.5` into a name and unparsed options."""
    name, _, option_list = spec.partition(":")
    options = {}
    for option in filter(str.strip, option_list.split(",")):
        key, separator, value = (part.strip() for part in option.partition("="))
        if not separator or key in options:
            raise InvalidArgument(
                f"policy: in {spec!r}, give each option once, as in qomax-sda:q=0.9,gamma=0.5"
            )
        options[key] = value
    return name.strip(), options


def parse_options(policy: str, options: Mapping[str, object]) -> Options:
    """Validate the options of `policy` and apply its defaults. Numbers may be strings."""
    if policy not in POLICIES:
        raise InvalidArgument(f"policy: {policy!r} is unknown; use one of {', '.join(POLICIES)}")
    options_type = POLICIES[policy].options_type
    try:
        return msgspec.convert(options, options_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        option_names = ", ".join(options_type.__struct_fields__) or "no options"
        raise InvalidArgument(f"policy_options: {error}; {policy} takes {option_names}") from None


def create_policy(
    name: str,
    arm_count: int,
    *,
    seed: int,
    budget: int | None = None,
    options: Mapping[str, object] = frozendict(),
) -> Policy:
    """Create a policy in its initial state, with arm indices from 0."""
    parsed_options = parse_options(name, options)
    policy = POLICIES[name].policy_type(seed=seed, options=parsed_options)
    policy.set_budget(budget)
    policy.add_arms(arm_count)
    return policy
