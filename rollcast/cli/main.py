"""The `rollcast` command."""

import os
import sys
from typing import Annotated

import typer

from rollcast.launch.parentage import ERROR_VARIABLE
from rollcast.launch.threads import QUIET_THREADS
from rollcast_proto.errors import RollcastError, printable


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
    from rollcast.cli import results, services

    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command()(services.train)
    app.command("eval")(results.evaluate)
    for command in (results.status, results.plot, results.export, results.check, results.config):
        app.command()(command)
    for service in (services.learner, services.inference, services.env_server, services.keygen):
        app.command()(service)
    return app


def main() -> None:
    # Thread pools read their settings when NumPy and torch load, so those load only after this.
    os.environ.update(QUIET_THREADS | dict(os.environ))
    error_file = os.environ.pop(ERROR_VARIABLE, None)
    try:
        build_app()(prog_name="rollcast")
    except RollcastError as error:
        if error_file:  # the parent shows it, once, however many children met it
            os.write(int(error_file), str(error).encode(errors="replace"))
        else:
            print(f"error: {printable(str(error).rstrip())}", file=sys.stderr)
        sys.exit(error.exit_status)
