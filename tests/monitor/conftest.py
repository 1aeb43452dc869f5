import shutil
import subprocess

import pytest


@pytest.fixture
def run_program(require_program):
    """Return a function that runs an optional program and checks its exit code.

    The function returns stdout, or stderr if `expected_exit_code` is not 0.
    """

    def run_and_check(program, *args, expected_exit_code=0, **options):
        command = [require_program(shutil.which(program), program), *args]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        return result.stderr if expected_exit_code else result.stdout

    return run_and_check
