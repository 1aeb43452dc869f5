"""The events that watchers receive: new bests, leader changes, outages and the end of the study."""

from typing import Literal

from msgspec import Struct

type EventKind = Literal["best", "leader", "finished", "outage", "recovery"]


class Event(Struct, gc=False):
    sequence: int
    kind: EventKind
    time: float
    trial_count: int
    """The number of trials opened before the event."""
    arm: int | None = None
    trial_id: str = ""
    reward: float | None = None
    host: str | None = None
    reason: str = ""
