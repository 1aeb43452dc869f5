"""Bearer-token authentication for gRPC."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from qomax_server.auth import TokenSet
from qomax_server.monitor.server_metrics import ServerMetrics

type Handler = grpc.RpcMethodHandler[Any, Any]


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Requires a token for every method except health checks."""

    def __init__(self, tokens: TokenSet, metrics: ServerMetrics) -> None:
        self._tokens = tokens
        self._metrics = metrics

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Handler | None]],
        details: grpc.HandlerCallDetails,
    ) -> Handler | None:
        header = str(dict(details.invocation_metadata or ()).get("authorization", ""))
        is_health_check = details.method.startswith("/grpc.health.v1.Health/")
        if is_health_check or self._tokens.validate_header(header):
            return await continuation(details)
        # A streaming handler rejects the call without reading its request.
        return grpc.stream_stream_rpc_method_handler(self._reject_call)

    async def _reject_call(
        self, requests: object, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        self._metrics.record_auth_failure()
        await context.abort(
            grpc.StatusCode.UNAUTHENTICATED,
            "token: missing or invalid; set QOMAX_TOKEN, or send 'authorization: Bearer TOKEN'",
        )
