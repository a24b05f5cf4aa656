"""The commands that run one service."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rollcast.cli import options as o
from rollcast.flags import Changes, Device, Flag, MaxTime, PlainFlag, parse_changes
from rollcast.launch import services
from rollcast.launch.options import deadline_after
from rollcast.run_settings import new_folder
from rollcast.serving.serve import ServeOptions, run_server
from rollcast.steering.tracking import tracked
from rollcast_config.reading import parse_assignments
from rollcast_learner.options import LearnerOptions
from rollcast_runtime.address import Address, Place
from rollcast_runtime.keys import generate_key
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions

DEFAULT_LEARNER = "127.0.0.1:5555"


def learner(
    run: o.RunFlags,
    service: o.ServiceFlags,
    out: o.Out = None,
    max_time: MaxTime = None,
    change: Changes = None,
    bind: Annotated[str, Flag("The address that workers connect to.", "HOST:PORT")] = DEFAULT_LEARNER,
    device: Device = "auto",
    expect_env_servers: Annotated[int, Flag("Wait up to 30 s for this many env servers.", "N")] = 1,
    expect_replicas: Annotated[int, Flag("Wait up to 30 s for this many inference replicas.", "N")] = 1,
    linger: Annotated[
        float, Flag("Stay to tell late workers that the run is over; may be inf.", "SECONDS")
    ] = 3.0,
    create_key: Annotated[bool, Flag("Make the --key file if it is missing.")] = False,
    trust: o.Trust = False,
) -> None:
    """Run a learner, or one of several under torchrun. Workers may connect to it in any order."""
    place = Place.from_torchrun()
    if place and place.rank:  # torchrun gives all ranks the same flags
        own = _numbered(replace(service, key=None).options(), place.local_rank)
        raise typer.Exit(services.run_follower(own, place, device))
    if create_key and service.key and not service.key.exists():
        generate_key(service.key)
    options = service.options()
    options.set_up("learner")
    settings = run.settings()
    address = Address.parse(bind, "--bind")
    options.security.require(address)
    learner = LearnerOptions(
        settings=settings,
        folder=RunFolder(out or new_folder(settings)).pinned(),
        bind=address,
        device=device,
        deadline=deadline_after(max_time),
        expected=(expect_env_servers, expect_replicas),
        linger=linger,
        changes=parse_changes(change),
        place=place,
    )
    with tracked(settings, learner.folder, options.log_format):
        raise typer.Exit(services.run_learner(options, learner))


def inference(
    service: o.ServiceFlags,
    lifetime: o.LifetimeFlags,
    learner: o.LearnerAddress = DEFAULT_LEARNER,
    bind: Annotated[str | None, Flag("The address to listen on. Default: any port.", "HOST:PORT")] = None,
    advertise: Annotated[
        str | None, Flag("The address that env servers use, behind NAT.", "HOST:PORT")
    ] = None,
    device: Device = "auto",
) -> None:
    """Run one inference replica."""
    address = Address.parse(learner, "--learner")
    own, public = o.address(bind, "--bind"), o.address(advertise, "--advertise")
    raise typer.Exit(
        services.run_inference(service.options(), address, device, own, public, lifetime.lifetime())
    )


def env_server(
    service: o.ServiceFlags,
    lifetime: o.LifetimeFlags,
    learner: o.LearnerAddress = DEFAULT_LEARNER,
    workers: Annotated[
        int | None,
        Flag("Run N servers and restart any that dies. Their --http ports count up.", "N", min=1),
    ] = None,
    own_inference: Annotated[
        bool, Flag("Host an inference replica for this server's envs, on --device. It needs torch.")
    ] = False,
    device: Device = "cpu",
) -> None:
    """Run an env server. It needs no torch, unless it hosts its own replica."""
    options = service.options()
    address = Address.parse(learner, "--learner")
    options.security.require(address)
    work = partial(
        services.run_env_server,
        learner=address,
        own_inference=own_inference,
        device=device,
        lifetime=lifetime.lifetime(),
    )
    if workers is None:
        raise typer.Exit(work(options))
    options.set_up("env-server")
    works = [partial(work, _numbered(options, number)) for number in range(workers)]
    preloaded = services.WITH_TORCH if own_inference else services.WITHOUT_TORCH
    raise typer.Exit(services.keep_running("env-server", works, preloaded))


def serve(
    options: ServeOptions, logs: o.LogFlags, assignments: o.Assignments = None, trust: o.Trust = False
) -> None:
    """Serve a policy over HTTP, and optionally log its decisions or learn from their rewards."""
    logs.options().set_up("serve")
    raise typer.Exit(run_server(options, parse_assignments(assignments or ()), logs.options(), trust))


def keygen(file: Annotated[Path, PlainFlag("The key file to write.", name="FILE")]) -> None:
    """Make the key that lets services on different hosts trust each other."""
    generate_key(file)
    print(f"Wrote {file}. Give every service --key with this file, and keep it secret.")


def _numbered(options: ServiceOptions, number: int) -> ServiceOptions:
    """The options of one of several processes that share their flags. Their --http ports count up."""
    http = options.http
    return replace(options, http=http and Address(http.host, http.port and http.port + number))
