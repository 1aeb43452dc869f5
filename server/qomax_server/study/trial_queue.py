"""The trials that users have enqueued, until each has a result."""

from collections.abc import Iterable

from msgspec import Struct, field

MAX_ATTEMPT_COUNT = 3
"""An entry is dropped after this many trials with no result: it may be crashing its workers."""


class QueueEntry(Struct, array_like=True, gc=False):
    arm: int
    params: str
    attempt_count: int = 0
    is_running: bool = False


class TrialQueue(Struct, forbid_unknown_fields=True):
    entries: dict[int, QueueEntry] = field(default_factory=dict)
    """By id, in order of enqueuing."""
    next_id: int = 0
    id_by_trial_number: dict[int, int] = field(default_factory=dict)

    def add_entry(self, arm: int, params: str) -> None:
        self.entries[self.next_id] = QueueEntry(arm, params)
        self.next_id += 1

    def start_entry(self, entry_id: int, trial_number: int) -> None:
        self.entries[entry_id].attempt_count += 1
        self.entries[entry_id].is_running = True
        self.id_by_trial_number[trial_number] = entry_id

    def find_waiting_entry_id(self, trial_number: int) -> int | None:
        """Return the entry of a trial that ended with no result, if no other trial runs it."""
        entry_id = self.id_by_trial_number.get(trial_number, -1)
        entry = self.entries.get(entry_id)
        return entry_id if entry and not entry.is_running else None

    def requeue_trial(self, trial_number: int) -> None:
        if entry := self.entries.get(self.id_by_trial_number.get(trial_number, -1)):
            entry.is_running = False
            if entry.attempt_count >= MAX_ATTEMPT_COUNT:
                self.remove_trials([trial_number])

    def remove_trials(self, trial_numbers: Iterable[int]) -> None:
        for number in trial_numbers:
            self.entries.pop(self.id_by_trial_number.pop(number, -1), None)
        if not self.entries:
            self.id_by_trial_number.clear()
