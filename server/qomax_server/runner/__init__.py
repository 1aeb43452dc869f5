"""The implementation of `qomax run`, which runs an external command as a worker."""
