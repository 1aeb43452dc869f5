"""The server's exception hierarchy. Each message names the field, the value and the remedy."""


class RequestError(Exception):
    """The request was rejected, and changed no state."""


class InvalidArgument(RequestError, ValueError):
    """A request field is malformed or exceeds a limit."""


class NotFound(RequestError):
    """The study or trial does not exist."""


class Conflict(RequestError):
    """The study exists with different settings, or the trial has a different result."""


class Unavailable(RequestError):
    """The failure is transient, and the request may be retried."""


class Overloaded(RequestError):
    """A concurrency limit was reached, and the request may be retried."""


class DataLossError(Exception):
    """Stored data cannot be decoded."""


class StartupError(Exception):
    """The server cannot start with this configuration."""
