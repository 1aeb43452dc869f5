"""The bounded set of results from which the sampler learns about one arm."""

from msgspec import Struct, field

from qomax_server.samplers.space import Params

MAX_OBSERVATION_COUNT = 128
"""Fitting a model is cubic in this number."""

BEST_COUNT = 40
RECENT_COUNT = 32
HISTORY_COUNT = 40
"""An eviction keeps the best results, the latest, and a uniform sample of the others."""

_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B9


class Observation(Struct, frozen=True, array_like=True):
    params: Params
    score: float
    """Larger is better. It is -inf for a failed trial."""
    number: int
    """How many results of the arm came before this one."""


class Observations(Struct):
    """At most `MAX_OBSERVATION_COUNT` results of one arm, in order of arrival."""

    retained: list[Observation] = field(default_factory=list)
    total_count: int = 0
    """The number of results added, including those evicted since."""

    def add(self, params: Params, score: float) -> None:
        """Add a result. `params` is a configuration of the space, and is not copied."""
        self.retained.append(Observation(params, score, self.total_count))
        self.total_count += 1
        if len(self.retained) > MAX_OBSERVATION_COUNT:
            self._evict_observations()

    def copy(self) -> Observations:
        """Return a snapshot that later calls of `add` do not change."""
        return Observations(self.retained.copy(), self.total_count)

    def _evict_observations(self) -> None:
        older = sorted(self.retained[:-RECENT_COUNT], key=lambda entry: -entry.score)
        # A fixed hash of the number makes the sample uniform over the whole history.
        others = sorted(
            older[BEST_COUNT:], key=lambda entry: entry.number * _GOLDEN_RATIO_MULTIPLIER % 2**32
        )
        kept = sorted(older[:BEST_COUNT] + others[:HISTORY_COUNT], key=lambda entry: entry.number)
        self.retained = kept + self.retained[-RECENT_COUNT:]
