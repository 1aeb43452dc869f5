"""The qomax SDK, which assigns trials to the arms most likely to give the best single reward."""

from qomax.client import AsyncClient, Client
from qomax.errors import (
    Conflict,
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    Unauthenticated,
    Unavailable,
    WorkerStopped,
)
from qomax.records import ArmStatus, Duels, Event, Outage, Record, Status
from qomax.space import Categorical, Float, Int
from qomax.study import AsyncStudy, Study
from qomax.trial import AsyncTrial, Trial

__all__ = [
    "ArmStatus",
    "AsyncClient",
    "AsyncStudy",
    "AsyncTrial",
    "Categorical",
    "Client",
    "Conflict",
    "DataLoss",
    "Duels",
    "Error",
    "Event",
    "Float",
    "Int",
    "InvalidArgument",
    "NotFound",
    "Outage",
    "Record",
    "Status",
    "Study",
    "Trial",
    "Unauthenticated",
    "Unavailable",
    "WorkerStopped",
]
