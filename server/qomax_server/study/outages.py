"""The state of a study's circuit breakers, which `result_classification` updates."""

from msgspec import Struct, field

MIN_RUN_LENGTH = 10
"""Fewer consecutive failures are never an outage."""

MIN_PROBE_INTERVAL_SECONDS = 0.05
MAX_PROBE_INTERVAL_SECONDS = 30
MAX_PROBE_INTERVAL_TRIALS = 1000


class Outage(Struct, array_like=True):
    """An open circuit breaker: for one arm, for one host, or for the study if both are None."""

    arm: int | None
    host: str | None
    started: float
    first_failure_number: int
    """Trials below this number predate the outage, so their success does not end it."""
    first_probe_number: int
    """The number of the first trial opened after the outage began."""
    reason: str
    """The latest failure reason."""
    failure_count: int
    last_failure_time: float
    last_probe_time: float
    last_probe_number: int
    probe_count: int = 0
    has_failed_probe: bool = False
    sampled_failures: list[tuple[int, int]] = field(default_factory=list)
    """The arm and number of each voided failure that a sampler still counts."""

    def is_probe_due(self, now: float, *, use_short_interval: bool) -> bool:
        """Back off exponentially: the interval is proportional to the outage's duration.

        `use_short_interval` is for a study with no reward and no cost, where a corrected script
        may start at any time.
        """
        duration = self.last_failure_time - self.started
        interval = duration / (100 if use_short_interval else 4)
        interval = min(max(interval, MIN_PROBE_INTERVAL_SECONDS), MAX_PROBE_INTERVAL_SECONDS)
        # `abs` keeps probing if the clock is set back.
        return abs(now - max(self.last_failure_time, self.last_probe_time)) >= interval

    def is_arm_probe_due(self, next_number: int) -> bool:
        """Back off in trials, so that slow probes take a shrinking share of the workers' time."""
        interval = (self.last_probe_number - self.first_probe_number) // 2 + 2
        return next_number >= self.last_probe_number + min(interval, MAX_PROBE_INTERVAL_TRIALS)


class FailureRun(Struct, array_like=True, omit_defaults=True, gc=False):
    """Consecutive failures. Positions are values of `OutageState.success_count`."""

    first_number: int
    last_position: int
    length: int = 0
    surprisal: float = 0
    """The negative log probability of the run, given each arm's earlier failure rate."""
    has_later_success: bool = False
    """Whether a trial that was opened after the first failure has succeeded on another host."""


class HeldFailure(Struct, array_like=True, gc=False):
    """A failure that may belong to an outage. Meanwhile the policy sees a pending pull."""

    number: int
    arm: int
    host: str
    seconds: float
    position: int
    awaits_arm_success: bool
    awaits_host_success: bool = True
    cost: float | None = None


class OutageState(Struct, array_like=True):
    outages: list[Outage] = field(default_factory=list)
    held_failures: list[HeldFailure] = field(default_factory=list)
    run_by_host: dict[str, FailureRun] = field(default_factory=dict)
    """Since the host's last success."""
    study_run_by_arm: dict[int, FailureRun] = field(default_factory=dict)
    """Since the study's last success."""
    success_count: int = 0
    """It advances only while some failure is tracked."""
    min_study_run_length: int = MIN_RUN_LENGTH
    """For runs that depend on arms with no success, which would repeat after a false alarm.

    It doubles after a study outage in which no probe failed.
    """

    @property
    def is_clear(self) -> bool:
        return not (self.outages or self.held_failures or self.study_run_by_arm or self.run_by_host)

    def find_outage(self, *, arm: int | None = None, host: str | None = None) -> Outage | None:
        """Return the outage with exactly this scope."""
        return next((o for o in self.outages if o.arm == arm and o.host == host), None)

    def find_worker_outage(self, worker: str) -> Outage | None:
        """Return the host or study outage that limits `worker` to probes."""
        if not self.outages:
            return None
        return self.find_outage(host=parse_host(worker)) or self.find_outage()


def parse_host(worker: str) -> str:
    """Return the part of a worker name before the last colon, or else the whole name."""
    return worker.rpartition(":")[0] or worker
