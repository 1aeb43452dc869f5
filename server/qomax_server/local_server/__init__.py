"""A private server in a subprocess, for notebooks and tests."""
