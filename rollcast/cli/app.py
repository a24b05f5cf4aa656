"""The commands that `rollcast` offers."""

import errno
import inspect
import math
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import data, results, services, training
from rollcast.cli import options as o
from rollcast.flags import PlainFlag
from rollcast.launch.services import keep_running
from rollcast_proto.errors import RollcastError, disk_trouble
from rollcast_runtime.logs import configure_logging


def _print_version(asked: bool) -> None:
    if asked:
        import rollcast

        print(rollcast.__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Distributed reinforcement learning that ends in the same weights on any number of servers."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (
        *(training.train, training.fork, training.sweep, results.evaluate, results.status, results.plot),
        *(results.compare, results.export, results.check, results.config, results.diagnose, results.verify),
        *(results.report, results.reproduce, results.track, data.record, data.import_model, services.serve),
        *(services.learner, services.inference, services.env_server, supervise, services.keygen),
    ):
        name = {"evaluate": "eval", "import_model": "import"}.get(command.__name__)
        summary = inspect.cleandoc(command.__doc__ or "").partition("\n")[0]  # Typer's own is cut short
        app.command(name, short_help=summary)(o.as_command(command))
    return app


def run_command(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        build_app()(arguments, prog_name="rollcast")
    except SystemExit as end:
        if isinstance(end.code, int):
            return end.code
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RollcastError(disk_trouble(error, error.filename or "the disk")) from None
        raise
    return 0


def supervise(
    command: Annotated[list[str], PlainFlag("After --, the arguments of `rollcast`.", name="COMMAND")],
    mark: Annotated[Path | None, PlainFlag("Create this file when the service exits with 0.", "FILE")] = None,
    log_format: o.LogFormat = o.Format.text,
) -> None:
    """Run a service, and restart it if it crashes. An error that the service reports itself is final."""
    configure_logging("supervise", log_format)
    status = 0
    try:
        status = keep_running(command[0], [partial(run_command, command)], [__name__], patience=math.inf)
    finally:
        if mark and not status:
            mark.touch()
    raise typer.Exit(status)
