"""Extract code examples from the docs, and run them against a test server."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.servers import ROOT


def extract_snippet(page, heading, language):
    """Return the first code block in `language` under `heading` in `docs/PAGE`."""
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}")[2].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def build_example_env(server, **extra_variables):
    """Return the client environment of `server`, with this `python` and `qomax` first on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{server.env['PATH']}"
    return server.env | {"PATH": path} | extra_variables


def run_example(server, directory, *command, **extra_variables):
    """Run `command` in `directory`, assert that it succeeds, and return its standard output."""
    env = build_example_env(server, **extra_variables)
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
