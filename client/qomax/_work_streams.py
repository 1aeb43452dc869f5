"""`Work` streams, which carry frequent `NextArm` and `Report` calls at a lower cost.

A channel has two streams, however many threads or tasks call. A call takes the sequential stream if
that is idle, because it needs the fewest thread switches. All others share the concurrent stream.
"""

import asyncio
import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, override

import grpc
from google.protobuf.message import Message

from qomax import _fork
from qomax._status import SERVER_ERROR_TRAILERS, CallError, is_server_error
from qomax._sync import Backend
from qomax._waiters import Waiter, resolve_waiters
from qomax.v1 import qomax_pb2 as pb

type CallMetadata = tuple[tuple[str, str], ...] | None
type _Outcome = Message | CallError | None
"""None means that the stream ended without answering the call."""

ATTEMPT_TIMEOUT_SECONDS = 30

_WORK_METHOD = "/qomax.v1.QoMaxService/Work"
_FIELD_BY_METHOD = frozendict(NextArm="next_arm", Report="report")
_STATUS_CODE_BY_NUMBER = frozendict((code.value[0], code) for code in grpc.StatusCode)
# A proxy applies its body size limit, 1 MiB by default in nginx, to a whole stream.
_MAX_STREAM_BYTES = 2**20 - 2**16
_FRAME_HEADER_BYTES = 5
_MAX_CALLS_PER_MESSAGE = 256
_IDLE_TIMEOUT_SECONDS = 0.25
# Streams are used after this many calls, each within the idle timeout of the previous one.
_MIN_BURST_CALL_COUNT = 8
# Calls on a stream share its deadline. A short reuse period leaves each a full attempt timeout.
_REUSE_SECONDS = 5


class WorkStreamPool:
    """The `Work` streams of one channel."""

    def __init__(self, channel: grpc.Channel, metadata: CallMetadata) -> None:
        work_rpc: Any = channel.stream_stream(_WORK_METHOD, None, pb.WorkResponse.FromString)
        self._start_rpc: Callable[[Iterator[bytes]], Any] = lambda requests: work_rpc(
            requests, ATTEMPT_TIMEOUT_SECONDS + _REUSE_SECONDS, metadata
        )
        # Reentrant, because a signal handler or a finalizer can call or fork at any point.
        self._lock = threading.RLock()
        self._stream_by_type: dict[type[_Stream], _Stream] = {}
        self._call_ids = itertools.count()
        self._burst_call_count = 0
        self._last_call_time = 0.0

    async def try_call(
        self, backend: Backend, method: str, request: object, timeout: float
    ) -> Message | None:
        """Send `request` on a stream. Return None if the caller must make a unary call instead.

        The server may have received the request even so. Both methods are idempotent.
        """
        if (field_name := _FIELD_BY_METHOD.get(method)) is None:
            return None
        now = time.monotonic()
        is_in_burst = now < self._last_call_time + _IDLE_TIMEOUT_SECONDS
        self._burst_call_count = self._burst_call_count + 1 if is_in_burst else 0
        self._last_call_time = now
        if self._burst_call_count < _MIN_BURST_CALL_COUNT:
            return None
        if timeout >= ATTEMPT_TIMEOUT_SECONDS:
            timeout = math.inf  # The stream's deadline applies, which saves a timer per call.
        call_id = next(self._call_ids)
        waiter: Waiter[_Outcome] = backend.create_waiter()
        stream = None
        try:
            with self._lock:
                stream = self._stream_by_type.get(_SequentialStream)
                stream_type = _ConcurrentStream if stream and stream.is_busy else _SequentialStream
                data = stream_type.encode_call(call_id, {field_name: request})
                stream = self._stream_by_type.get(stream_type)
                while not (stream and stream.try_submit(call_id, data, waiter, now)):
                    stream = stream_type(self._start_rpc, self._lock)
                    self._stream_by_type[stream_type] = stream
            outcome = await waiter.wait_for_result(timeout)
        except asyncio.CancelledError:
            raise  # The call continues, as a unary call does in its thread.
        except BaseException:
            if stream:
                stream.abandon_call(call_id)
            raise
        if isinstance(outcome, CallError):
            raise outcome
        return outcome

    def close_streams(self) -> None:
        """End the current streams once their calls are answered. Later calls open new ones."""
        with self._lock:
            for stream in self._stream_by_type.values():
                stream.close()


class _Stream(ABC):
    """One `Work` RPC. Its thread holds the fork barrier, so that a caller never blocks on it."""

    def __init__(self, start_rpc: Callable[[Iterator[bytes]], Any], lock: threading.RLock) -> None:
        self._lock = lock
        self._is_open = True
        self._has_abandoned_call = False
        self._expires_at = time.monotonic() + _REUSE_SECONDS
        self._remaining_bytes = _MAX_STREAM_BYTES
        self._waiter_by_call_id: dict[int, Waiter[_Outcome]] = {}
        self._unsent_calls: SimpleQueue[bytes] = SimpleQueue()
        """An empty value ends the requests."""
        self._rpc_future: Future[Any] = Future()
        threading.Thread(
            target=self._run_rpc, args=(start_rpc,), name="qomax-stream", daemon=True
        ).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiter_by_call_id)

    @staticmethod
    @abstractmethod
    def encode_call(call_id: int, fields: dict[str, Any]) -> bytes:
        """Return a serialized `WorkRequest` with one call."""

    def try_submit(self, call_id: int, data: bytes, waiter: Waiter[_Outcome], now: float) -> bool:
        """Queue the call, or close the stream if it is used up. The caller holds the lock."""
        self._remaining_bytes -= _FRAME_HEADER_BYTES + len(data)
        if not self._is_open or self._remaining_bytes < 0 or now > self._expires_at:
            self.close()
            return False
        self._waiter_by_call_id[call_id] = waiter
        self._unsent_calls.put(data)
        return True

    def abandon_call(self, call_id: int) -> None:
        """Cancel the RPC, and with it this call, as soon as the other calls are answered."""
        self._has_abandoned_call = True
        self._waiter_by_call_id.pop(call_id, None)
        self.close()

    def close(self) -> None:
        """Accept no more calls, and end the RPC if none is pending."""
        with self._lock:
            self._is_open = False
        if not self._waiter_by_call_id:
            self._unsent_calls.put(b"")
            if self._has_abandoned_call:
                self._rpc_future.add_done_callback(lambda future: future.result().cancel())

    @abstractmethod
    def _generate_requests(self) -> Iterator[bytes]:
        """Yield the messages to send. It runs in a thread of gRPC."""

    @abstractmethod
    def _wait_for_end(self, rpc: Any) -> bool:
        """Block until `rpc` ends. Return whether its status applies to the pending calls."""

    def _run_rpc(self, start_rpc: Callable[[Iterator[bytes]], Any]) -> None:
        status = None
        try:
            with _fork.barrier, suppress(ValueError):  # Another thread closed the channel.
                rpc = start_rpc(self._generate_requests())
                self._rpc_future.set_result(rpc)
                if self._wait_for_end(rpc) and rpc.code() != grpc.StatusCode.OK:
                    status = rpc.code(), rpc.details(), rpc.trailing_metadata()
        finally:
            self.close()
            self._resolve_calls(
                (call_id, CallError(*status) if status else None)
                for call_id in list(self._waiter_by_call_id)
            )

    def _wait_for_call(self) -> bytes:
        while True:
            try:
                return self._unsent_calls.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except Empty:
                # A slow server must not cause new streams, each with its own running calls.
                if not self.is_busy:
                    self.close()

    def _resolve_calls(self, outcomes: Iterable[tuple[int, _Outcome]]) -> None:
        resolve_waiters(
            [
                (waiter, outcome)
                for call_id, outcome in outcomes
                if (waiter := self._waiter_by_call_id.pop(call_id, None))
            ]
        )
        if not self._is_open:
            self.close()


class _SequentialStream(_Stream):
    """Carries one call at a time. The thread that sends a request also reads its response."""

    @staticmethod
    @override
    def encode_call(call_id: int, fields: dict[str, Any]) -> bytes:
        return pb.WorkRequest(**fields).SerializeToString()

    @override
    def _generate_requests(self) -> Iterator[bytes]:
        rpc = self._rpc_future.result()
        with suppress(grpc.RpcError, StopIteration):
            while data := self._wait_for_call():
                yield data
                response = next(rpc)
                outcome = getattr(response, response.WhichOneof("answer"))
                self._resolve_calls([(id_, outcome) for id_ in list(self._waiter_by_call_id)])

    @override
    def _wait_for_end(self, rpc: Any) -> bool:
        # `rpc.code` would also block, but wake up at each message.
        end_event = threading.Event()
        rpc.add_done_callback(lambda _: end_event.set())
        return end_event.wait()


class _ConcurrentStream(_Stream):
    """Carries any number of calls. Those that are waiting are sent in one message."""

    @staticmethod
    @override
    def encode_call(call_id: int, fields: dict[str, Any]) -> bytes:
        request = pb.WorkRequest()
        request.concurrent_calls.add(id=call_id, **fields)
        return request.SerializeToString()

    @override
    def _generate_requests(self) -> Iterator[bytes]:
        while data := self._wait_for_call():
            count = min(self._unsent_calls.qsize(), _MAX_CALLS_PER_MESSAGE - 1)
            # Concatenation merges serialized messages.
            yield b"".join([data, *[self._unsent_calls.get() for _ in range(count)]])

    @override
    def _wait_for_end(self, rpc: Any) -> bool:
        try:
            for response in rpc:
                self._resolve_calls(list(map(_parse_answer, response.concurrent_answers)))
        except grpc.RpcError as error:
            return not is_server_error(error)  # The server rejected the stream, not its calls.
        return False


def _parse_answer(answer: pb.ConcurrentAnswer) -> tuple[int, _Outcome]:
    outcome = getattr(answer, answer.WhichOneof("answer") or "error")
    if isinstance(outcome, pb.CallError):
        code = _STATUS_CODE_BY_NUMBER[outcome.code]
        outcome = CallError(code, outcome.message, SERVER_ERROR_TRAILERS)
    return answer.id, outcome
