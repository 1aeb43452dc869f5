"""The qomax server, command line and lab. The SDK is the `qomax` package of this distribution."""

lazy from qomax_server.local_server.launcher import local

__all__ = ["local"]
