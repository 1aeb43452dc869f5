"""Prometheus metrics of this server process."""

from functools import cache
from importlib.metadata import version

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    PlatformCollector,
    ProcessCollector,
    disable_created_metrics,
)

# The default buckets start at 5 ms, which exceeds the latency of nearly every RPC.
_LATENCY_BUCKETS = [
    float(f"{mantissa}e{exponent}") for exponent in range(-4, 1) for mantissa in (1, 2.5, 5)
]


class ServerMetrics:
    """The collectors of one server, in a registry of their own."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        PlatformCollector(registry=self.registry)
        build_info = Info("qomax_build", "Server version", registry=self.registry)
        build_info.info({"version": version("qomax")})
        call_count = Counter(
            "qomax_calls",
            "gRPC calls, by method and status code",
            labelnames=["method", "code"],
            registry=self.registry,
        )
        call_latency = Histogram(
            "qomax_call_seconds",
            "gRPC call latency in seconds",
            labelnames=["method"],
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self._get_call_counter = cache(call_count.labels)
        self._get_call_histogram = cache(call_latency.labels)
        self._commit_latency = Histogram(
            "qomax_commit_seconds",
            "Commit latency in seconds",
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self._store_error_count = Counter(
            "qomax_store_errors",
            "Calls and background checks that failed with a store error",
            registry=self.registry,
        )
        self.loaded_studies = Gauge(
            "qomax_loaded_studies", "Studies in the in-memory cache", registry=self.registry
        )

    def record_store_error(self) -> None:
        self._store_error_count.inc()

    def record_call(self, method: str, code: str, seconds: float) -> None:
        self._get_call_counter(method, code).inc()
        self._get_call_histogram(method).observe(seconds)

    def record_auth_failure(self) -> None:
        # The method label is empty, so that unauthenticated clients cannot create series.
        self._get_call_counter("", "UNAUTHENTICATED").inc()

    def record_commit(self, seconds: float) -> None:
        self._commit_latency.observe(seconds)
