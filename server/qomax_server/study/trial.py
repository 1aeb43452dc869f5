"""The trial record, and the generation of trial ids and seeds."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from qomax_server.policies.prng import hash_counter

type TrialState = Literal["open", "completed", "failed", "released", "expired", "voided"]

STATES_WITHOUT_RESULT = frozenset({"open", "released", "expired"})

_SEED_MASK = 2**31 - 1


class Trial(Struct, gc=False):
    number: int
    """The index in the study, from 0."""
    id: str
    arm: int
    seed: int | None
    started: float
    deadline: float | None
    """The end of the lease, or None unless the trial is open."""
    lease_seconds: float
    state: TrialState = "open"
    reward: float | None = None
    worker: str = ""
    params: str | None = ""
    """JSON text. Empty means the arm's `default_params`, and None that sampling is in progress."""
    finished: float | None = None
    cost: float | None = None
    reason: str = ""
    metadata: str = ""
    source_id: str = ""
    """For an imported trial, its id in the original source."""

    @property
    def text_length(self) -> int:
        return len(self.reason) + len(self.metadata) + len(self.params or "")

    @property
    def seconds(self) -> float:
        """The duration. It is 0 if the trial is open or the clock was set back."""
        finished = self.finished
        return finished - self.started if finished and finished > self.started else 0.0


def format_trial_id(number: int, nonce: str) -> str:
    """Return a trial id. `nonce` keeps ids unique after a restore or a deletion."""
    return f"{number}-{nonce}"


def parse_trial_number(trial_id: str) -> int:
    """Return the number in `trial_id`, or -1, which matches no trial, if it is malformed."""
    prefix = trial_id.partition("-")[0]
    return int(prefix) if prefix.isdecimal() and len(prefix) < 18 else -1


def generate_trial_seeds(study_seed: int, trial_numbers: Iterable[int]) -> list[int]:
    """Return a distinct seed per trial number. Each step permutes the 31-bit integers."""
    key = hash_counter(study_seed, 2**40)
    offset = key >> 32
    odd_multiplier = key & _SEED_MASK | 1
    values = [(offset + number * odd_multiplier) & _SEED_MASK for number in trial_numbers]
    return [(bits ^ bits >> 15) * 0x2C1B3C6D & _SEED_MASK for bits in values]
