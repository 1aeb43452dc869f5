"""Arm-selection algorithms. They are pure: no clock, I/O, protobuf or metrics."""

from qomax_server.policies.allocation import ArmAllocation
from qomax_server.policies.base import Duels, Policy, PolicyCounters, PolicyStats
from qomax_server.policies.registry import POLICIES, create_policy, parse_options, parse_policy_spec
from qomax_server.policies.scores import FAILED_SCORE

__all__ = [
    "FAILED_SCORE",
    "POLICIES",
    "ArmAllocation",
    "Duels",
    "Policy",
    "PolicyCounters",
    "PolicyStats",
    "create_policy",
    "parse_options",
    "parse_policy_spec",
]
