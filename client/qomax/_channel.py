"""The transport: gRPC channels per address, and failover between addresses."""

import json
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, override

import grpc
from google.protobuf.message import Message

from qomax import _fork
from qomax._config import ClientConfig, load_system_certificates
from qomax._status import is_server_error
from qomax._sync import Backend
from qomax._work_streams import WorkStreamPool
from qomax.v1.qomax_pb2_grpc import QoMaxServiceStub

type Request = Message | Callable[[], Iterator[Message]]
"""A message, or a factory that creates a request stream for each attempt."""

_SERVICE_CONFIG = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}
_CHANNEL_OPTIONS = (
    # Select a random replica if a DNS name resolves to several.
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    ("SingleThreadedUnaryStream", 1),
    ("grpc.use_local_subchannel_pool", 1),  # A child must not reuse its parent's connections.
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),  # Despite its name, this is the connect timeout.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.http2.max_pings_without_data", 0),
)
# Detects an unresponsive server within four seconds.
_PING_TIMEOUT_MS = 2500
# On a slow link, pings queue behind a large transfer, which therefore has its own connection.
_TRANSFER_PING_TIMEOUT_MS = 20_000
_TRANSFER_METHODS = frozenset(
    {"ImportTrials", "ListTrials", "ListBestTrials", "ListStudies", "RenderReport"}
)
_MIN_TRANSFER_REQUEST_BYTES = 2**16
_STUDY_RESPONSE_METHODS = frozenset({"CreateStudy", "GetStudy", "UpdateStudy"})
_LONG_RUNNING_METHODS = frozenset({"WatchStudy", "ImportTrials"})
_HEALTH_CHECK_METHOD = "/grpc.health.v1.Health/Check"
_HEALTH_CHECK_INTERVAL_SECONDS = 0.5

# Keeps inherited channels referenced in a forked child. Finalizing one there would break it.
_inherited_endpoints: list[object] = []


class ChannelClosedError(Exception):
    """Another thread closed the channel during the call."""


class _Endpoint(NamedTuple):
    channel: grpc.Channel
    stub: QoMaxServiceStub
    stream_pool: WorkStreamPool
    transfer_channel: grpc.Channel
    """It connects on first use."""
    transfer_stub: QoMaxServiceStub


class ChannelPool(_fork.ForkListener):
    """Sends calls to one address, and fails over to the next when it is unavailable."""

    def __init__(self, config: ClientConfig) -> None:
        self._addresses = config.addresses
        self._tls = config.tls
        self._metadata = (("authorization", f"Bearer {config.token}"),) if config.token else None
        # `SystemRandom` balances workers across replicas even if they all call `random.seed`.
        self._current_index = random.SystemRandom().randrange(len(self._addresses))
        self._endpoint_by_index: dict[int, _Endpoint] = {}
        self._endpoint_lock = threading.RLock()
        self._transfer_methods = set(_TRANSFER_METHODS)
        _fork.listeners.add(self)

    async def attempt_call(
        self, backend: Backend, method: str, request: Request, byte_count: float, timeout: float
    ) -> Any:
        """Send `request`, which has `byte_count` bytes, once, and return the response.

        A request stream has an infinite `byte_count`, and ignores `timeout`.

        Raises:
            grpc.RpcError: The call failed.
            ChannelClosedError: Another thread closed the channel during the call.
        """
        index = self._current_index
        endpoint = self._endpoint_by_index.get(index) or await backend.run_blocking(
            partial(self._open_endpoint, index)
        )
        try:
            if method in self._transfer_methods or byte_count >= _MIN_TRANSFER_REQUEST_BYTES:
                run_call = self._run_transfer
            else:
                response = await endpoint.stream_pool.try_call(backend, method, request, timeout)
                if response is not None:
                    return response
                run_call = self._run_unary_call
            return await backend.run_blocking(
                partial(run_call, endpoint, method, request, timeout),
                is_long_running=method in _LONG_RUNNING_METHODS,
            )
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                self._current_index = (index + 1) % len(self._addresses)
            if error.code() == grpc.StatusCode.UNAVAILABLE and is_server_error(error):
                # Reconnect, because the DNS name may also resolve to healthy replicas.
                await backend.run_blocking(partial(self._close_endpoint, index, endpoint))
            if method in _STUDY_RESPONSE_METHODS and "ping timeout" in (error.details() or ""):
                self._transfer_methods.add(method)  # The study may have many arms.
            raise
        except ValueError:
            if self._endpoint_by_index.get(index) is endpoint:
                raise
            raise ChannelClosedError from None

    def close(self) -> None:
        for index, endpoint in list(self._endpoint_by_index.items()):
            self._close_endpoint(index, endpoint)

    @override
    def before_fork(self) -> None:
        for endpoint in list(self._endpoint_by_index.values()):
            endpoint.stream_pool.close_streams()

    @override
    def after_fork_in_child(self) -> None:
        _inherited_endpoints.append(self._endpoint_by_index)
        self._endpoint_by_index = {}

    @_fork.barrier
    def _run_unary_call(
        self, endpoint: _Endpoint, method: str, request: Request, timeout: float
    ) -> Any:
        response = getattr(endpoint.stub, method)(request, timeout, self._metadata)
        return response if isinstance(response, Message) else _read_first_message(response)

    @_fork.barrier
    def _run_transfer(
        self, endpoint: _Endpoint, method: str, request: Request, timeout: float
    ) -> Any:
        """Call on the transfer channel. Health checks on the other detect a frozen server."""
        rpc = getattr(endpoint.transfer_stub, method)
        if isinstance(request, Message):
            future = rpc.future(request, timeout, self._metadata)
        else:
            future = rpc.future(request(), None, self._metadata)
        try:
            while True:
                with suppress(grpc.FutureTimeoutError):
                    return future.result(_HEALTH_CHECK_INTERVAL_SECONDS)
                try:
                    check_health: Any = endpoint.channel.unary_unary(_HEALTH_CHECK_METHOD)
                    check_health(b"", timeout, self._metadata)
                except grpc.RpcError as error:
                    # Other codes come from a live peer, such as a proxy without this route.
                    if error.code() == grpc.StatusCode.UNAVAILABLE and not future.done():
                        raise
        except grpc.FutureCancelledError:
            raise ChannelClosedError from None
        finally:
            future.cancel()

    def _open_endpoint(self, index: int) -> _Endpoint:
        with _fork.barrier, self._endpoint_lock:
            if endpoint := self._endpoint_by_index.get(index):
                return endpoint
            channel = self._create_channel(index, _PING_TIMEOUT_MS)
            transfer_channel = self._create_channel(index, _TRANSFER_PING_TIMEOUT_MS)
            endpoint = self._endpoint_by_index[index] = _Endpoint(
                channel=channel,
                stub=QoMaxServiceStub(channel),
                stream_pool=WorkStreamPool(channel, self._metadata),
                transfer_channel=transfer_channel,
                transfer_stub=QoMaxServiceStub(transfer_channel),
            )
            return endpoint

    def _create_channel(self, index: int, ping_timeout_ms: int) -> grpc.Channel:
        options = (
            *_CHANNEL_OPTIONS,
            ("grpc.keepalive_timeout_ms", ping_timeout_ms),
            ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
            # A machine-wide HTTP proxy must receive neither the calls nor the token.
            ("grpc.enable_http_proxy", int("grpc_proxy" in os.environ)),
        )
        if not self._tls:
            return grpc.insecure_channel(self._addresses[index], options)
        credentials = grpc.ssl_channel_credentials(
            root_certificates=self._tls.root_certificates or load_system_certificates(),
            private_key=self._tls.private_key,
            certificate_chain=self._tls.certificate_chain,
        )
        return grpc.secure_channel(self._addresses[index], credentials, options)

    @_fork.barrier
    def _close_endpoint(self, index: int, endpoint: _Endpoint) -> None:
        with self._endpoint_lock:
            if self._endpoint_by_index.get(index) is not endpoint:
                return
            del self._endpoint_by_index[index]
        endpoint.channel.close()
        endpoint.transfer_channel.close()


def _read_first_message(responses: Any) -> Any:
    """Read one message and cancel the stream, which would block forks. The caller resumes it."""
    try:
        return next(responses)
    finally:
        responses.cancel()
