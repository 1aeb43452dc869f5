"""The syntax of the placeholders in a command, and their environment variables."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

VARIABLE_BY_PLACEHOLDER = frozendict(
    arm="QOMAX_ARM",
    seed="QOMAX_SEED",
    trial="QOMAX_TRIAL",
    study="QOMAX_STUDY",
    params="QOMAX_PARAMS",
    dir="QOMAX_TRIAL_DIR",
    worker_index="QOMAX_WORKER_INDEX",
)
NAME_REGEX = rf"{'|'.join(VARIABLE_BY_PLACEHOLDER)}|params\.[^{{}}]+"
# Braces after a dollar sign are shell syntax, not a placeholder.
PLACEHOLDER_PATTERN = re.compile(
    rf"\{{(?P<escaped>\{{(?:{NAME_REGEX})\}})\}}|(?<!\$)\{{(?P<name>{NAME_REGEX})\}}"
)
FLAG_OPERATOR = ":+"
SPREAD_OPERATOR = "..."

_OPERATOR_PATTERN = re.compile(r"(:[-+]|\.\.\.\Z)")
_OPTION_PREFIX_PATTERN = re.compile(r"[^\s={}$]+=")


class Placeholder(NamedTuple):
    source: str
    """The placeholder as written, with its braces."""
    name: str
    operator: str
    operand: str
    is_whole_argument: bool
    is_option_value: bool
    """Whether it has no operator, and is the value of an argument such as `--depth=…`."""

    @classmethod
    def from_match(cls, match: re.Match[str]) -> Self:
        name, operator, operand = [*_OPERATOR_PATTERN.split(match["name"], maxsplit=1), "", ""][:3]
        prefix = match.string[: match.start()]
        is_suffix = match.end() == len(match.string)
        has_option_prefix = bool(_OPTION_PREFIX_PATTERN.fullmatch(prefix))
        return cls(
            source=match[0],
            name=name,
            operator=operator,
            operand=operand,
            is_whole_argument=is_suffix and not prefix,
            is_option_value=is_suffix and has_option_prefix and not operator,
        )

    @property
    def is_param(self) -> bool:
        return self.name.startswith("params.")


def find_placeholders(argument: str) -> Iterator[Placeholder]:
    """Yield the placeholders in `argument` that are not escaped."""
    for match in PLACEHOLDER_PATTERN.finditer(argument):
        if match["name"]:
            yield Placeholder.from_match(match)


def is_value_set(value: object) -> bool:
    """Return whether `value` enables a flag. The number 0 does, because it may be its value."""
    return value is not False and value not in (None, "", [])


def get_variable_name(placeholder_name: str) -> str:
    suffix = re.sub(r"\W", "_", placeholder_name.removeprefix("params."), flags=re.ASCII).upper()
    return VARIABLE_BY_PLACEHOLDER.get(placeholder_name, f"QOMAX_PARAM_{suffix}")
