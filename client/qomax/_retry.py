"""Retries with backoff, and the mapping from gRPC status codes to the SDK's exceptions."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from qomax import errors
from qomax._channel import ChannelClosedError, ChannelPool, Request
from qomax._config import ClientConfig
from qomax._status import is_server_error
from qomax._sync import Backend
from qomax._work_streams import ATTEMPT_TIMEOUT_SECONDS

logger = logging.getLogger("qomax")

_MAX_REQUEST_BYTES = 16 * 2**20
_INITIAL_DELAY_SECONDS = 0.02
_MAX_DELAY_SECONDS = 1
_ERROR_BY_CODE: frozendict[StatusCode, type[errors.Error]] = frozendict(
    {
        StatusCode.INVALID_ARGUMENT: errors.InvalidArgument,
        StatusCode.NOT_FOUND: errors.NotFound,
        StatusCode.ALREADY_EXISTS: errors.Conflict,
        StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    }
)
# A broken connection can produce any of these codes. Every RPC is idempotent.
_RETRYABLE_CODES = frozenset(
    {
        StatusCode.UNAVAILABLE,
        StatusCode.DEADLINE_EXCEEDED,
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.CANCELLED,
        StatusCode.UNKNOWN,
        StatusCode.INTERNAL,
    }
)
# gRPC maps most HTTP client errors to a retryable code. Only 408 and 429 are transient.
_HTTP_CLIENT_ERROR = re.compile(r"http2 header with status: (?!408|429)(4\d\d)")


def generate_backoff_delays(multiplier: float = 2) -> Iterator[float]:
    """Yield exponentially growing delays in seconds, with jitter to desynchronize workers."""
    delay = _INITIAL_DELAY_SECONDS
    while True:
        yield delay * (0.5 + os.urandom(1)[0] / 510)
        delay = min(multiplier * delay, _MAX_DELAY_SECONDS)


def generate_retry_delays(status_code: StatusCode) -> Iterator[float]:
    """Yield backoff delays in seconds for `status_code`.

    UNAVAILABLE uses a multiplier of 1.2, because each retry may select another replica.
    """
    return generate_backoff_delays(1.2 if status_code == StatusCode.UNAVAILABLE else 2)


class RetryingStub:
    """Calls RPC methods by name, and retries transient failures.

    It is separate from `Connection`, so that `LeaseManager` holds no reference to the connection:
    `qomax_server.local` releases the leases in the connection's finalizer.
    """

    def __init__(self, config: ClientConfig, has_connected: bool) -> None:
        self.has_connected = has_connected
        self._config = config
        self.is_closed = False
        self._has_logged_failure = False
        """Concurrent calls log one warning between them, until a later attempt succeeds."""
        self._channel_pool = ChannelPool(config)

    async def call_method(
        self, backend: Backend, method: str, request: Request, deadline: float = math.inf
    ) -> Any:
        """Return the response to `request`. Retries stop at `deadline`, in monotonic time."""
        byte_count = request.ByteSize() if isinstance(request, Message) else math.inf
        if _MAX_REQUEST_BYTES < byte_count < math.inf:
            raise errors.InvalidArgument(
                f"the request has {byte_count:,} bytes, over the limit of 16 MiB; "
                "split it into smaller calls"
            )
        start_time = time.monotonic()
        delays = None
        while not self.is_closed:
            timeout = max(1, min(ATTEMPT_TIMEOUT_SECONDS, deadline - time.monotonic()))
            is_after_failure = self._has_logged_failure
            try:
                response = await self._channel_pool.attempt_call(
                    backend, method, request, byte_count, timeout
                )
            except grpc.RpcError as error:
                if self.is_closed:  # Closing the client cancelled the call.
                    break
                self.has_connected |= is_server_error(error)
                self._raise_unless_retryable(error, start_time, deadline)
                if not delays and self.has_connected and not self._has_logged_failure:
                    self._has_logged_failure = True
                    logger.warning("Retrying %s: %s", self._config.address, error.details())
                delays = delays or generate_retry_delays(error.code())
            except ChannelClosedError:
                continue
            else:
                if is_after_failure and self._has_logged_failure:
                    self._has_logged_failure = False
                    logger.warning("%s is available again", self._config.address)
                self.has_connected = True
                return response
            await backend.sleep(next(delays))
        raise errors.Error("the client is closed")

    def close(self) -> None:
        self.is_closed = True
        self._channel_pool.close()

    def _raise_unless_retryable(
        self, error: grpc.RpcError, start_time: float, deadline: float
    ) -> None:
        code = error.code()
        details = error.details()
        config = self._config
        if code in _ERROR_BY_CODE:
            raise _ERROR_BY_CODE[code](details) from None
        if not is_server_error(error) and (match := _HTTP_CLIENT_ERROR.search(details or "")):
            if match[1] == "413":
                raise errors.InvalidArgument(
                    f"the request is over the body size limit of the proxy at {config.address} "
                    "(HTTP 413); in nginx, set `client_max_body_size 0`"
                ) from None
            raise errors.Error(f"{config.address} returned HTTP {match[1]}") from None
        if code not in _RETRYABLE_CODES or (code == StatusCode.INTERNAL and is_server_error(error)):
            error_type = errors.DataLoss if code == StatusCode.DATA_LOSS else errors.Error
            raise error_type(f"{config.address} returned {code.name}: {details}") from None
        now = time.monotonic()
        if not self.has_connected and now >= min(deadline, start_time + config.connect_seconds):
            raise errors.Unavailable(
                f"cannot connect to {config.address}; check that `qomax serve` is running there, "
                f"and that the client and the server both use TLS or neither does ({details})"
            ) from None
        if self.has_connected and now >= min(deadline, start_time + config.retry_seconds):
            raise errors.Unavailable(
                f"{config.address} has been unavailable for {now - start_time:.0f} s: {details}"
            ) from None
