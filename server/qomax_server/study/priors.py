"""What a study learns from studies of related problems. The field names are stored keys."""

from collections.abc import Sequence

from msgspec import Struct, field


class ArmPrior(Struct, frozen=True, omit_defaults=True, gc=False):
    log_rank: float
    """The logarithm of its harmonic mean rank by best score, relative to that of a typical arm."""
    log_cost: float | None = None
    """The logarithm of its mean cost, in an arbitrary unit that is common to all arms."""
    configurations: tuple[str, ...] = ()
    """Its best sampled parameters, as JSON text, in the order in which to try them."""


class Prior(Struct, frozen=True):
    """It is computed once, at creation, and stored with the settings. It holds no rewards."""

    study_names: tuple[str, ...]
    arms: dict[int, ArmPrior] = field(default_factory=dict)
    """By index, the initial arms that a source has too."""

    def get_configurations(self, arm: int) -> Sequence[str]:
        return self.arms[arm].configurations if arm in self.arms else ()
