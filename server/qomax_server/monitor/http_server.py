"""The routes, startup and shutdown of the HTTP server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from qomax_server.config import Address, ServerConfig
from qomax_server.errors import StartupError
from qomax_server.monitor.middleware import HEALTH_PATH, create_auth_middleware
from qomax_server.monitor.page.cache import PartCache
from qomax_server.monitor.page.rendering import compile_templates
from qomax_server.monitor.page.views import PageViews
from qomax_server.monitor.server_metrics import ServerMetrics
from qomax_server.monitor.study_metrics import render_study_metrics
from qomax_server.store import Store, StoreError
from qomax_server.time_slicing import TimeSlicer


@asynccontextmanager
async def serve_http(
    address: Address,
    config: ServerConfig,
    store: Store,
    metrics: ServerMetrics,
    is_serving: Callable[[], bool],
) -> AsyncIterator[Address]:
    """Serve HTTP on `address` until the context exits, and yield the bound address.

    Raises:
        StartupError: `address` cannot be bound.
    """

    async def handle_health_check(request: web.Request) -> web.Response:
        if not is_serving():
            raise web.HTTPServiceUnavailable(text="NOT_SERVING\n")
        return web.Response(text="SERVING\n")

    async def handle_metrics(request: web.Request) -> web.Response:
        chunks = [generate_latest(metrics.registry)]
        with suppress(StoreError):  # The server metrics must remain available during an outage.
            chunks += await render_study_metrics(store)
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=_stream_chunks(chunks), headers=headers)

    compile_templates()  # Compiling on the first request would block the event loop during RPCs.
    part_cache = PartCache(store)
    views = PageViews(store, part_cache, config)
    app = web.Application(middlewares=[create_auth_middleware(config)])
    app.router.add_get("/", views.handle_study_list)
    app.router.add_get("/study", views.handle_study)
    app.router.add_get("/trial", views.handle_trial)
    app.router.add_get(HEALTH_PATH, handle_health_check)
    app.router.add_get("/metrics", handle_metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner,
                host=address.host,
                port=address.port,
                ssl_context=config.tls.create_ssl_context() if config.tls else None,
            ).start()
        except OSError as error:
            raise StartupError(
                f"cannot listen on {address} ({error.strerror}); set another address with --http"
            ) from None
        yield address._replace(port=runner.addresses[0][1])
    finally:
        await runner.cleanup()
        await part_cache.close()


async def _stream_chunks(chunks: list[bytes]) -> AsyncIterator[bytes]:
    time_slicer = TimeSlicer()
    for chunk in chunks:
        yield chunk
        await time_slicer.yield_if_due()
