"""The commands that `rollcast` offers."""

from typing import Annotated

import typer

from rollcast.cli import results, services, training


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
    for trains in (training.train, training.fork, training.sweep):
        app.command()(trains)
    app.command("eval")(results.evaluate)
    for command in (
        results.status,
        results.plot,
        results.compare,
        results.export,
        results.check,
        results.config,
        results.verify,
        results.reproduce,
        results.track,
    ):
        app.command()(command)
    for service in (
        services.learner,
        services.inference,
        services.env_server,
        services.supervise,
        services.keygen,
    ):
        app.command()(service)
    return app
