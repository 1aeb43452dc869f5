"""Generated from proto/qomax/v1 by `make stubs`."""
