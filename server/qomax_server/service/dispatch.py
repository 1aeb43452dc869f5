"""Dispatch RPCs, with concurrency limits, status code mapping and metrics."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc import StatusCode

from qomax.v1 import qomax_pb2 as pb
from qomax_server import errors
from qomax_server.monitor.server_metrics import ServerMetrics
from qomax_server.service.decoding import create_request_decoder
from qomax_server.service.servicer import QoMaxServicer
from qomax_server.service.work_stream import StatusError, WorkCallRequest, WorkStream
from qomax_server.store import StoreError
from qomax_server.study import limits

logger = logging.getLogger("qomax")

SERVICE = pb.DESCRIPTOR.services_by_name["QoMaxService"]

type Context = grpc.aio.ServicerContext[bytes, bytes]
type Handler = Callable[[Any, Context], Awaitable[Any]]

MAX_STREAMS = 500
MAX_IN_FLIGHT_BYTES = 256 * 2**20

_STATUS_CODE_BY_ERROR: frozendict[type[Exception], StatusCode] = frozendict(
    {
        errors.InvalidArgument: StatusCode.INVALID_ARGUMENT,
        errors.NotFound: StatusCode.NOT_FOUND,
        errors.Conflict: StatusCode.ALREADY_EXISTS,
        errors.DataLossError: StatusCode.DATA_LOSS,
        errors.Unavailable: StatusCode.UNAVAILABLE,
        errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
        StoreError: StatusCode.UNAVAILABLE,
    }
)
# Lets the SDK distinguish the server's own UNAVAILABLE from a connection failure.
_SERVER_ERROR_METADATA = (("qomax-answered", "1"),)


class ConcurrencyLimiter:
    """Rejects calls above a limit at once, because queueing them would only use memory."""

    def __init__(self, call_kind: str, max_count: int) -> None:
        self._call_kind = call_kind
        self._max_count = max_count
        self._count = 0
        self._byte_count = 0

    def acquire(self, size: int) -> None:
        if self._count >= self._max_count or self._byte_count + size > MAX_IN_FLIGHT_BYTES:
            raise errors.Overloaded(
                f"{self._count:,} {self._call_kind} are in progress; retry with backoff"
            )
        self._count += 1
        self._byte_count += size

    def release(self, size: int) -> None:
        self._count -= 1
        self._byte_count -= size


class RpcDispatcher:
    def __init__(self, servicer: QoMaxServicer, metrics: ServerMetrics, max_waiting: int) -> None:
        self._servicer = servicer
        self._metrics = metrics
        self._call_limiter = ConcurrencyLimiter("calls", max_waiting)
        self._stream_limiter = ConcurrencyLimiter("watchers and imports", MAX_STREAMS)
        self.is_stopping = False

    def register_handlers(self, server: grpc.aio.Server) -> None:
        handlers = {method.name: self._create_handler(method) for method in SERVICE.methods}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )

    def _create_handler(self, method: MethodDescriptor) -> grpc.RpcMethodHandler[Any, Any]:
        if method.name == "Work":
            return grpc.stream_stream_rpc_method_handler(self._handle_work_stream)
        decode = create_request_decoder(method)
        servicer_method = getattr(self._servicer, method.name)

        async def handle_unary(request: bytes, context: Context) -> Any:
            return (await servicer_method(decode(request))).SerializeToString()

        async def handle_client_stream(requests: AsyncIterator[bytes], context: Context) -> Any:
            response = await servicer_method(decode(request) async for request in requests)
            return response.SerializeToString()

        async def handle_server_stream(request: bytes, context: Context) -> None:
            async for response in servicer_method(decode(request)):
                await context.write(response.SerializeToString())  # Applies backpressure.
                if self.is_stopping:
                    raise errors.Unavailable("the server is stopping")

        if method.client_streaming:
            handler = self._wrap_handler(method.name, handle_client_stream, self._stream_limiter)
            return grpc.stream_unary_rpc_method_handler(handler)
        if method.server_streaming:
            handler = self._wrap_handler(method.name, handle_server_stream, self._stream_limiter)
            return grpc.unary_stream_rpc_method_handler(handler)
        handler = self._wrap_handler(method.name, handle_unary, self._call_limiter)
        return grpc.unary_unary_rpc_method_handler(handler)

    def _wrap_handler(self, method: str, handler: Handler, limiter: ConcurrencyLimiter) -> Handler:
        async def handle_call(request: Any, context: Context) -> Any:
            size = len(request) if type(request) is bytes else 0
            try:
                return await self._run_call(method, limiter, size, handler, request, context)
            except StatusError as error:
                await context.abort(error.code, error.message, _SERVER_ERROR_METADATA)

        return handle_call

    async def _handle_work_stream(self, _: object, context: Context) -> None:
        try:
            await WorkStream(context, self._run_work_call, lambda: self.is_stopping).serve()
        except errors.InvalidArgument as error:
            await context.abort(*_convert_error("Work", error), _SERVER_ERROR_METADATA)
        except StatusError as error:
            await context.abort(error.code, error.message, _SERVER_ERROR_METADATA)

    def _run_work_call(self, request: WorkCallRequest, size: int) -> Awaitable[Any]:
        """Limit and count a call of the Work stream as if it were unary."""
        method = "Report" if type(request) is pb.ReportRequest else "NextArm"
        return self._run_call(
            method, self._call_limiter, size, self._invoke_servicer, method, request
        )

    def _invoke_servicer(self, method: str, request: WorkCallRequest) -> Any:
        if request is None:
            raise errors.InvalidArgument("call: set next_arm or report")
        limits.validate_name("study", request.study)
        return getattr(self._servicer, method)(request)

    async def _run_call(
        self,
        method: str,
        limiter: ConcurrencyLimiter,
        size: int,
        handler: Callable[..., Awaitable[Any]],
        *args: object,
    ) -> Any:
        """Return the result of `handler(*args)`, or raise `StatusError`. Record the metrics."""
        start_time = time.perf_counter()
        code_name = "CANCELLED"
        try:
            limiter.acquire(size)
            try:
                response = await handler(*args)
            finally:
                limiter.release(size)
            code_name = "OK"
            return response
        except grpc.aio.BaseError:  # The client disconnected during a stream.
            raise
        except Exception as error:
            if isinstance(error, StoreError):
                self._metrics.record_store_error()
            code, message = _convert_error(method, error)
            code_name = code.name
            raise StatusError(code, message) from None
        finally:
            self._metrics.record_call(method, code_name, time.perf_counter() - start_time)


def _convert_error(method: str, error: Exception) -> tuple[StatusCode, str]:
    for error_type, code in _STATUS_CODE_BY_ERROR.items():
        if isinstance(error, error_type):
            prefix = "the store is unavailable: " if error_type is StoreError else ""
            # A trailer is limited to 8 KiB, and percent-encoding can triple the length.
            return code, f"{prefix}{error}".encode()[:2000].decode(errors="ignore")
    logger.error("%s failed", method, exc_info=error)
    return StatusCode.INTERNAL, "internal server error; see the server's log"
