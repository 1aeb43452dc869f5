"""Fixtures for tests of `qomax import`."""

import pytest

from tests.cli.importing import run_import


@pytest.fixture
def import_text(shared_server, tmp_path):
    """Return a function that imports text into a study, and returns the command's output."""

    def write_and_import(study, file_name, text, *options, code=0):
        (tmp_path / file_name).write_text(text)
        return run_import(shared_server, study, tmp_path / file_name, *options, code=code)

    return write_and_import
