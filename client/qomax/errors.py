"""The exceptions that the SDK raises."""


class Error(Exception):
    """The base class of the SDK's exceptions."""


class InvalidArgument(Error, ValueError):
    """An argument is invalid or exceeds a limit. The call changed nothing."""


class NotFound(Error):
    """The study or trial does not exist."""


class Conflict(Error):
    """The study exists with different settings, or the trial has a different result."""


class DataLoss(Error):
    """The study's stored data is corrupt. Restore a backup, or delete the study."""


class Unauthenticated(Error):
    """The token is missing or invalid."""


class Unavailable(Error):
    """No server responded before the timeout. The call may still have been applied."""


class WorkerStopped(Error):
    """The caller's trials kept failing during an outage of the study or of this host."""
