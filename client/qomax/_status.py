"""The status of a failed call."""

from collections.abc import Sequence
from typing import Any, cast, override

import grpc

SERVER_ERROR_TRAILERS = (("qomax-answered", "1"),)


class CallError(grpc.RpcError):
    """The status of one call on a `Work` stream."""

    def __init__(self, code: grpc.StatusCode, details: str, trailers: Any = ()) -> None:
        super().__init__(code, details)
        self._code = code
        self._details = details
        self._trailers = trailers

    @override
    def code(self) -> grpc.StatusCode:
        return self._code

    @override
    def details(self) -> str:
        return self._details

    @override
    def trailing_metadata(self) -> Any:
        return self._trailers


def is_server_error(error: grpc.RpcError) -> bool:
    """Return whether `error` came from a qomax server, not from the transport or a proxy."""
    return SERVER_ERROR_TRAILERS[0] in cast(Sequence[object], error.trailing_metadata() or ())
