"""A run's copies of its `--init-from` and teacher policies, which let it resume without the originals.

checkpoints/sources/<hash of the name>.safetensors
"""

import contextlib
import os
from pathlib import Path

import safetensors
import safetensors.torch

from rollcast_config.settings import flatten, merge, nested
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.storage.checkpoints import Checkpoints
from rollcast_learner.storage.chunks import sha256
from rollcast_policy.saved import SavedPolicy, SourcePolicies, find_source, reading_sources
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.files import read_json, replace_file
from rollcast_runtime.runfolder import FORK, RunFolder

_KEYS = ("init_from", "distil.teacher")


def state_beside(source: SavedPolicy) -> tuple[str, Snapshot] | None:
    """The algorithm's class name and state, from the intact checkpoint that is nearest to a policy file.

    Policy files up to format 3 do not hold that state themselves.
    """
    folder = source.path.absolute().parent
    run = RunFolder(folder.parent)
    paths = run.checkpoints() if folder.name == "policies" else []
    for path in sorted(paths, key=lambda path: abs(int(path.name.removeprefix("step-")) - source.steps)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
            state, arrays = Checkpoints(run).read_raw(path)
            return state["config"]["algo"].rpartition(":")[2], Snapshot(arrays, state["algorithm"])
    return None


def copies_in(folder: RunFolder) -> Path:
    return folder / "checkpoints" / "sources"


class Sources:
    def __init__(self, folder: RunFolder, settings: Settings, origin: Path | None) -> None:
        """For a run that has begun, `settings` are its saved ones, and `origin` is where it was started."""
        self._folder = folder
        self._names = _names_in(settings)
        self._origin = origin or Path()
        self._files = SourcePolicies()
        parent = (read_json(folder / FORK) or {}).get("parent") if origin else None
        runs = [folder, *([RunFolder(Path(parent))] if parent else [])]
        for name in self._names.values():
            places = [*(_copy_of(name, run) for run in runs), self._origin / name]
            if found := next((place for place in places if place.exists()), None):
                self._files.places[name] = found

    def under_saved_names(self, settings: Settings) -> Settings:
        """The `settings` of a resume, with each other name for the same source replaced by the saved one."""
        for key, given in _names_in(settings).items():
            if (name := self._names.get(key, given)) == given:
                continue
            file = find_source(given)
            if key != "init_from":  # with no copy, this builds the teacher, and the checkpoint fills it
                self._files.places.setdefault(name, file)
            place = self._files.places.get(name)
            if (self._origin / name).resolve() == Path(given).resolve() or (
                place and _same_weights(file, place)
            ):
                settings = merge(settings, nested(key, name))
        return settings

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """A context in which source policies are read from the run's copies, where those exist."""
        return reading_sources(self._files)

    def keep(self) -> None:
        """Copy the source policies that have been read into the run folder."""
        for name, saved in self._files.read.items():
            if not (copy := _copy_of(name, self._folder)).exists():
                copy.parent.mkdir(exist_ok=True)
                replace_file(copy, saved.to_bytes())


def _copy_of(name: str, folder: RunFolder) -> Path:
    return copies_in(folder) / f"{sha256(os.fsencode(name))[:12]}.safetensors"


def _names_in(settings: Settings) -> dict[str, str]:
    return {key: name for key, name in flatten(settings) if key in _KEYS and name}


def _same_weights(file: Path, place: Path) -> bool:
    try:
        one, other = (safetensors.torch.load_file(path) for path in (file, find_source(place)))
    except (OSError, UsageError, safetensors.SafetensorError):
        return False
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)
