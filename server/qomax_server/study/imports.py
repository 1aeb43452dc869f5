"""Import results from other sources.

An import runs `BeginImport`, any number of `StageTrials`, and `PublishImport`, each in its own
commit. It stages trials in a reserved number range, which no query reads until it is published.
After a failure, `FindAbandonedNumbers` returns the range to delete.
"""

from collections.abc import Iterable, Sequence
from typing import override

from msgspec import Struct, field

from qomax_server.errors import Conflict, InvalidArgument
from qomax_server.study import limits
from qomax_server.study.journal import JournalRecord, PullsStarted, ScoresObserved
from qomax_server.study.settings import Settings
from qomax_server.study.summary import ArmTotals
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction
from qomax_server.study.trial import Trial, format_trial_id, parse_trial_number

KEY_PREFIX = "i:"
"""Precedes the source id in the idempotency key of an imported trial."""

_MAX_TIMESTAMP = 253_402_000_000  # The year 9999, the limit of Python's datetime.


class ImportedTrial(Struct, gc=False):
    id: str
    """The identifier in the file or the study that is imported."""
    arm: str
    reward: float | None
    """None for a failure."""
    seed: int | None = None
    worker: str = ""
    started: float = 0
    finished: float = 0
    params: str = ""
    cost: float | None = None
    reason: str = ""
    metadata: str = ""
    source_id: str = ""
    """The identifier in the original source, if the trial was imported before."""


class ImportProgress(Struct, kw_only=True):
    """The trials that one import has durably staged."""

    generation: int
    nonce: str
    abandoned_numbers: range
    """The range in which earlier, unpublished imports may have left rows."""
    trial_numbers: range
    skipped_count: int = 0
    totals_by_arm: dict[int, ArmTotals] = field(default_factory=dict)
    max_text_length: int = 0

    def add_staged_trials(self, trials: Sequence[Trial], input_count: int) -> None:
        self.skipped_count += input_count - len(trials)
        self.trial_numbers = range(self.trial_numbers.start, self.trial_numbers.stop + len(trials))
        totals_by_arm = self.totals_by_arm
        for trial in trials:
            if (totals := totals_by_arm.get(trial.arm)) is None:
                totals = totals_by_arm[trial.arm] = ArmTotals()
            totals.add_result(trial)
            if trial.params or trial.metadata or trial.reason:
                self.max_text_length = max(self.max_text_length, trial.text_length)

    def validate_generation(self, transaction: StudyTransaction) -> None:
        if transaction.study.summary.import_generation != self.generation:
            raise Conflict("another import into this study has begun; run one at a time")


class BeginImport(Command[ImportProgress], frozen=True):
    nonce: str

    @override
    def apply(self, transaction: StudyTransaction) -> ImportProgress:
        summary = transaction.study.summary
        import_count = len(summary.import_ranges) + 1
        limits.validate_at_most("study", import_count, limits.MAX_IMPORT_COUNT, "imports")
        generation = transaction.begin_import()
        start = generation * limits.MAX_TRIALS_PER_STUDY
        return ImportProgress(
            generation=generation,
            nonce=self.nonce,
            abandoned_numbers=range(summary.first_staged_number, start),
            trial_numbers=range(start, start),
        )


class StageTrials(Command[list[Trial]], frozen=True):
    """Stage and return the trials that the study does not have yet."""

    progress: ImportProgress
    trials: Sequence[ImportedTrial]

    def __post_init__(self) -> None:
        trials = self.trials
        _validate_ids("trials: id", [trial.id for trial in trials])
        _validate_ids("trials: source_id", [trial.source_id for trial in trials if trial.source_id])
        for worker in {trial.worker for trial in trials}:
            limits.validate_text("trials: worker", worker)
        for params in {trial.params for trial in trials if trial.params}:
            limits.parse_json("trials: params", params)
        for metadata in {trial.metadata for trial in trials if trial.metadata}:
            limits.parse_json_object("metadata", metadata)
        for trial in trials:
            if trial.cost is not None:
                limits.validate_range("trials: cost", trial.cost, limits.MAX_COST)
            if not (0 <= trial.started <= _MAX_TIMESTAMP and 0 <= trial.finished <= _MAX_TIMESTAMP):
                raise InvalidArgument(
                    "trials: started and finished must be seconds since 1970, "
                    f"not {trial.started} and {trial.finished}"
                )

    @property
    @override
    def read_set(self) -> ReadSet:
        # Both ids are checked, because an export of release 0.1.0 has no `source_id`.
        ids = [trial.id for trial in self.trials]
        ids += [trial.source_id for trial in self.trials if trial.source_id]
        return ReadSet(
            list(map(parse_trial_number, ids)), [KEY_PREFIX + trial_id for trial_id in ids]
        )

    @override
    def apply(self, transaction: StudyTransaction) -> list[Trial]:
        self.progress.validate_generation(transaction)
        arms = transaction.study.settings.arms
        index_by_name = transaction.study.settings.arm_index_by_name
        if unknown_arms := {trial.arm for trial in self.trials} - index_by_name.keys():
            raise InvalidArgument(
                f"trials: the study has no arm {limits.quote(min(unknown_arms))}; add it first"
            )
        known_ids = _collect_known_ids(transaction)
        new_trials: list[Trial] = []
        number = self.progress.trial_numbers.stop
        nonce = self.progress.nonce
        for trial in self.trials:
            source_id = trial.source_id or trial.id
            if trial.id in known_ids or source_id in known_ids:
                continue
            known_ids.add(source_id)
            arm = index_by_name[trial.arm]
            if params := trial.params:
                params = "" if params == arms[arm].default_params else params
                limits.validate_at_most(
                    "trials: params", len(params), limits.MAX_TRIAL_PARAMS_BYTES, "characters"
                )
            started = trial.started or trial.finished or transaction.now
            new_trials.append(
                Trial(
                    number,
                    format_trial_id(number, nonce),
                    arm,
                    trial.seed,
                    started,
                    deadline=None,
                    lease_seconds=0,
                    state="failed" if trial.reward is None else "completed",
                    reward=trial.reward,
                    worker=trial.worker,
                    params=params,
                    finished=max(started, trial.finished),
                    cost=trial.cost,
                    reason=trial.reason,
                    metadata=trial.metadata,
                    source_id=source_id,
                )
            )
            number += 1
        transaction.stage_trials(new_trials)
        for staged in new_trials:
            numbers = range(staged.number, staged.number + 1)
            transaction.save_idempotency_key(KEY_PREFIX + staged.source_id, numbers)
        return new_trials


class PublishImport(Command[None], frozen=True):
    progress: ImportProgress

    @override
    def apply(self, transaction: StudyTransaction) -> None:
        progress = self.progress
        progress.validate_generation(transaction)
        if progress.trial_numbers:
            transaction.publish_import(
                progress.trial_numbers, progress.totals_by_arm, progress.max_text_length
            )


class FindAbandonedNumbers(Command[range], frozen=True):
    """Return the number range of a failed import, which is empty if it was published even so."""

    progress: ImportProgress

    @override
    def apply(self, transaction: StudyTransaction) -> range:
        start = self.progress.trial_numbers.start
        is_published = start in dict(transaction.study.summary.import_ranges)
        return range(start, start if is_published else start + limits.MAX_TRIALS_PER_STUDY)


def _validate_ids(field_name: str, ids: Sequence[str]) -> None:
    # Checking all ids at once is several times faster. A character has at most 4 bytes.
    is_short = 4 * max(map(len, ids), default=0) <= limits.MAX_NAME_BYTES
    if not (is_short and "".join(ids).isprintable() and all(map(str.strip, ids))):
        for trial_id in ids:
            limits.validate_name(field_name, trial_id)


def _collect_known_ids(transaction: StudyTransaction) -> set[str]:
    """Return the loaded trials' own ids, and the source ids of those that are not voided."""
    known_ids = {trial.id for trial in transaction.trials.values()}
    for key, numbers in transaction.idempotency_keys.items():
        # Release 0.1.0 deleted the trials of an abandoned import, but not their keys.
        trial = transaction.trials.get(numbers.start)
        if key.startswith(KEY_PREFIX) and trial and trial.state != "voided":
            known_ids.add(key.removeprefix(KEY_PREFIX))
    return known_ids


def build_import_records(trials: Iterable[Trial], settings: Settings) -> list[JournalRecord]:
    """Return the records that replay imported `trials` to the policy."""
    trials_by_arm: dict[int, list[Trial]] = {}
    for trial in trials:
        if trial.state != "voided":
            trials_by_arm.setdefault(trial.arm, []).append(trial)
    return [
        PullsStarted([(arm, len(arm_trials)) for arm, arm_trials in trials_by_arm.items()]),
        *(
            ScoresObserved.from_trials(arm_trials, settings)
            for arm_trials in trials_by_arm.values()
        ),
    ]
