"""The server's end of a `Work` stream, whose calls are sequential or concurrent."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import InvalidArgument
from qomax_server.service.decoding import decode_work_request

type WorkCallRequest = pb.NextArmRequest | pb.ReportRequest | None

_MAX_RESPONSE_BYTES = 2**20
"""A larger answer is sent in a message of its own."""
_MAX_RUNNING_CALLS = 900
"""Further calls wait. Two streams, which overlap at a replacement, fit the default call limit."""


@dataclass
class StatusError(Exception):
    """A call failed with this gRPC status."""

    code: grpc.StatusCode
    message: str


class WorkStream:
    def __init__(
        self,
        context: grpc.aio.ServicerContext[bytes, bytes],
        run_call: Callable[[WorkCallRequest, int], Awaitable[Any]],
        is_stopping: Callable[[], bool],
    ) -> None:
        """`run_call` takes a request and its size, and raises `StatusError` if the call fails."""
        self._context = context
        self._run_call = run_call
        self._is_stopping = is_stopping

    async def serve(self) -> None:
        """Answer calls until the client half-closes the stream, or the server stops.

        Raises:
            InvalidArgument: A message is malformed.
            StatusError: A sequential call failed.
        """
        request = await self._read_request()
        if request is not None and request.concurrent_calls:
            try:
                await self._serve_concurrently(request)
            except ExceptionGroup as group:
                # A disconnection both fails a write and cancels this task. The task group then
                # defers the cancellation, which gRPC would log as an error unless it is raised.
                await asyncio.sleep(0)
                error: Exception = group
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                raise error from None
        else:
            await self._serve_sequentially(request)

    async def _serve_sequentially(self, request: pb.WorkRequest | None) -> None:
        while request is not None:
            response = pb.WorkResponse(**await self._answer_call(request))
            await self._context.write(response.SerializeToString())
            request = await self._read_request()

    async def _serve_concurrently(self, request: pb.WorkRequest | None) -> None:
        answers: asyncio.Queue[bytes] = asyncio.Queue()
        semaphore = asyncio.Semaphore(_MAX_RUNNING_CALLS)
        async with asyncio.TaskGroup() as writer_tasks:
            writer_task = writer_tasks.create_task(self._write_answers(answers))
            async with asyncio.TaskGroup() as call_tasks:
                while request is not None:
                    if not request.concurrent_calls:
                        raise InvalidArgument("concurrent_calls: required in a concurrent stream")
                    for call in request.concurrent_calls:
                        await semaphore.acquire()
                        task = call_tasks.create_task(self._answer_concurrent_call(call, answers))
                        task.add_done_callback(lambda _: semaphore.release())
                    await answers.join()  # Applies backpressure to a client that does not read.
                    request = await self._read_request()
            await answers.join()
            writer_task.cancel()

    async def _read_request(self) -> pb.WorkRequest | None:
        if self._is_stopping() or type(data := await self._context.read()) is not bytes:
            return None
        return decode_work_request(data)

    async def _answer_call(self, call: pb.WorkRequest | pb.ConcurrentCall) -> dict[str, Any]:
        """Return the response, keyed by the name of its field."""
        field_name = call.WhichOneof("call")
        request = getattr(call, field_name) if field_name else None
        return {field_name or "": await self._run_call(request, call.ByteSize())}

    async def _answer_concurrent_call(
        self, call: pb.ConcurrentCall, answers: asyncio.Queue[bytes]
    ) -> None:
        try:
            fields = await self._answer_call(call)
        except StatusError as error:
            fields = {"error": pb.CallError(code=error.code.value[0], message=error.message)}
        response = pb.WorkResponse()
        response.concurrent_answers.add(id=call.id, **fields)
        answers.put_nowait(response.SerializeToString())

    async def _write_answers(self, answers: asyncio.Queue[bytes]) -> None:
        """Write the available answers together. Concatenation merges serialized messages."""
        while True:
            parts = [await answers.get()]
            parts += [answers.get_nowait() for _ in range(answers.qsize())]
            message = bytearray()
            for part in parts:
                if message and len(message) + len(part) > _MAX_RESPONSE_BYTES:
                    await self._context.write(bytes(message))
                    message.clear()
                message += part
            await self._context.write(bytes(message))
            for _ in parts:
                answers.task_done()
