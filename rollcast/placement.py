"""Whether a run should use a GPU, judging by its env and the size of its network."""

import platform
from typing import NamedTuple

import structlog

from rollcast.run_settings import resolve_new_run
from rollcast_config.layers import FILE, Layer
from rollcast_config.resolve import is_small_work
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()


SMALL_WORK = "using the CPU, which is quicker for so small a network. To use the GPU, give --device cuda"
_CPUS = ("x86_64", "AMD64", "aarch64", "arm64", "ARM64")
"""Every operating system's names for CPUs, since a run may have begun on another system."""


class Placement(NamedTuple):
    suits_gpu: bool
    simulates_on_gpu: bool


def find_placement(settings: Settings, folder: RunFolder | None) -> Placement:
    """A run that has begun stays on its kind of device, since another kind would round differently."""
    for checkpoint in reversed(folder.checkpoints() if folder else []):
        if state := (read_json(checkpoint / "state.json") or {}).get("state"):
            on_cpu = state["device"].startswith((*_CPUS, platform.machine()))
            return Placement(not on_cpu, state["pedigree"].get("on_gpu", False))
    if settings["env"].get("exclusive") and settings["env"].get("vector"):  # it may take minutes to make
        return Placement(True, True)
    try:
        layers, report = resolve_new_run([Layer(FILE, settings)], cuda=False)
    except RollcastError:  # the run will report it, or only its env servers have the env
        return Placement(True, False)
    return Placement(report.on_gpu or not is_small_work(layers.config, report.spec), report.on_gpu)


def device_for(name: str, settings: Settings, folder: RunFolder | None) -> str:
    """The `--device` to use, where `auto` picks the CPU for a small workload."""
    from rollcast_policy.devices import usable_gpus

    if name == "auto" and not usable_gpus():
        return "cpu"
    if name != "auto" or find_placement(settings, folder).suits_gpu:
        return name
    log.info(SMALL_WORK)
    return "cpu"
