"""The `qomax` command. Its modules import lazily, so that each command loads only what it uses."""

import atexit
import gc
import importlib
import logging
from collections import UserDict
from typing import Any, override

import click

from qomax_server.cli.portability import escape_unencodable_output
from qomax_server.errors import RequestError
lazy import qomax

_MODULE_AND_FUNCTION_BY_COMMAND = frozendict(
    {
        "serve": ("serve", "run_server"),
        "create": ("studies", "create_study"),
        "list": ("studies", "list_studies"),
        "status": ("studies", "show_status"),
        "best": ("studies", "show_best_trials"),
        "update": ("studies", "update_study"),
        "delete": ("studies", "delete_study"),
        "watch": ("studies", "watch_events"),
        "enqueue": ("trials", "enqueue_trial"),
        "next": ("trials", "request_trial"),
        "report": ("trials", "report_result"),
        "void": ("trials", "void_trials"),
        "run": ("run", "run"),
        "export": ("exporting", "export_trials"),
        "import": ("importing", "import_results"),
        "backup": ("storage", "create_backup"),
        "copy": ("storage", "copy_studies"),
        "simulate": ("lab", "run_simulation"),
        "replay": ("lab", "run_replay"),
    }
)


class _LazyCommands(UserDict[str, Any]):
    """Imports a command's module when the command is looked up."""

    @override
    def __getitem__(self, name: str) -> Any:
        module_name, function_name = self.data[name]
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), function_name)


class _ErrorHandlingGroup(click.Group):
    """Reports an expected exception as a message with exit code 1, without a traceback."""

    @override
    def main(self, *args: Any, **kwargs: Any) -> Any:
        escape_unencodable_output()
        # Skip the interpreter's final garbage collections, which take a sixth of `qomax next`.
        atexit.register(gc.freeze)
        # On Windows, click would expand wildcards and variables in names and failure reasons.
        return super().main(*args, windows_expand_args=False, **kwargs)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        logging.basicConfig(format="%(message)s")
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise
        except (RequestError, OSError, qomax.Error) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_ErrorHandlingGroup,
    commands=_LazyCommands(_MODULE_AND_FUNCTION_BY_COMMAND),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="qomax")
def main() -> None:
    """Allocate trials to the arm most likely to give the single best result."""
