"""Server startup and graceful shutdown."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from qomax_server.config import Address, ServerConfig
from qomax_server.errors import StartupError
from qomax_server.monitor.http_server import serve_http
from qomax_server.monitor.server_metrics import ServerMetrics
from qomax_server.service.clock import ClockMonitor
from qomax_server.service.commands import StudyWriter
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.service.dispatch import SERVICE, RpcDispatcher
from qomax_server.service.health_socket import serve_health_socket
from qomax_server.service.interceptors import AuthInterceptor
from qomax_server.service.maintenance import MaintenanceLoop
from qomax_server.service.queries import StudyReader
from qomax_server.service.servicer import QoMaxServicer
from qomax_server.store import StoreError, open_store
from qomax_server.study import limits

logger = logging.getLogger("qomax")

_SHUTDOWN_GRACE_SECONDS = 5
_THREAD_SWITCH_SECONDS = 5e-4
"""A commit releases the GIL about 20 times, and a busy thread keeps it for this long each time."""
_GRPC_OPTIONS = (
    # With SO_REUSEPORT, a second server could bind the same port and receive half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    # gRPC cancels calls above these limits. `ConcurrencyLimiter` rejects them first, with a reason.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


class _HealthStatus:
    def __init__(self) -> None:
        self.servicer = health.aio.HealthServicer()
        self.is_serving = False

    async def set_serving(self, is_serving: bool) -> None:
        self.is_serving = is_serving
        status = health_pb2.HealthCheckResponse
        for service in ("", SERVICE.full_name):
            await self.servicer.set(service, status.SERVING if is_serving else status.NOT_SERVING)


async def serve(config: ServerConfig, on_ready: Callable[[Address], None] = lambda _: None) -> None:
    """Serve until SIGTERM or SIGINT, then complete the calls in progress."""
    # The sampler's matrices are small, so more BLAS threads would only take CPU from workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    stop_event = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stop_event.set)

    async with AsyncExitStack() as stack:
        try:
            store = await open_store(config.db)
        except StoreError as error:
            raise StartupError(str(error)) from None
        stack.push_async_callback(store.close)

        metrics = ServerMetrics()
        health_status = _HealthStatus()
        clock_monitor = ClockMonitor()
        commit_loop = CommitLoop(store, metrics.record_commit, clock_monitor)
        metrics.loaded_studies.set_function(lambda: len(commit_loop.study_cache))
        maintenance_loop = MaintenanceLoop(
            store, commit_loop, clock_monitor, metrics, health_status.set_serving
        )
        writer = StudyWriter(store, commit_loop)
        servicer = QoMaxServicer(StudyReader(store, commit_loop), writer)
        dispatcher = RpcDispatcher(servicer, metrics, config.max_waiting)
        server = _create_grpc_server(config, dispatcher, metrics, health_status)
        address = _bind_port(server, config)
        await health_status.set_serving(True)
        await stack.enter_async_context(
            serve_health_socket(address.port, lambda: health_status.is_serving)
        )
        if config.http:
            bound_config = replace(config, listen=address)  # The page shows the actual port.
            http_address = await stack.enter_async_context(
                serve_http(
                    config.http, bound_config, store, metrics, lambda: health_status.is_serving
                )
            )
            scheme = "https" if config.tls else "http"
            logger.info("Status page and /metrics at %s://%s", scheme, http_address)

        async with asyncio.TaskGroup() as tasks:
            commit_task = tasks.create_task(commit_loop.run())
            maintenance_task = tasks.create_task(maintenance_loop.run())
            gc.freeze()  # Full collections then skip the modules, which shortens their pauses.
            await server.start()
            logger.info("Serving gRPC on %s, with studies in %s", address, store.location)
            on_ready(address)
            await stop_event.wait()

            logger.info("Stopping")
            maintenance_task.cancel()
            dispatcher.is_stopping = True
            await health_status.set_serving(False)
            await server.stop(_SHUTDOWN_GRACE_SECONDS)
            await writer.wait_for_cleanups()
            commit_task.cancel()


def _create_grpc_server(
    config: ServerConfig,
    dispatcher: RpcDispatcher,
    metrics: ServerMetrics,
    health_status: _HealthStatus,
) -> grpc.aio.Server:
    interceptors = [AuthInterceptor(config.tokens, metrics)] if config.tokens else []
    server = grpc.aio.server(options=_GRPC_OPTIONS, interceptors=interceptors)
    dispatcher.register_handlers(server)
    health_pb2_grpc.add_HealthServicer_to_server(health_status.servicer, server)
    services = SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(services, server)
    return server


def _bind_port(server: grpc.aio.Server, config: ServerConfig) -> Address:
    address = str(config.listen)
    try:
        if (tls := config.tls) is None:
            return config.listen._replace(port=server.add_insecure_port(address))
        credentials = grpc.ssl_server_credentials(
            [(tls.key.read_bytes(), tls.cert.read_bytes())],
            tls.client_ca.read_bytes() if tls.client_ca else None,
            require_client_auth=bool(tls.client_ca),
        )
        return config.listen._replace(port=server.add_secure_port(address, credentials))
    except RuntimeError:
        raise StartupError(
            f"cannot listen on {config.listen}; it may be in use, so set another with --listen"
        ) from None
