"""Policy files: the weights in safetensors, with everything needed to rebuild the policy as metadata."""

import base64
import contextlib
import inspect
import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter

from rollcast_config.algorithms import algorithm_class, tables_of
from rollcast_config.built_in import BUILT_IN
from rollcast_config.migrations import migrate
from rollcast_config.reading import find_saved_settings
from rollcast_config.settings import validate
from rollcast_config.timeline import Timeline, with_values
from rollcast_policy.build import build_policy
from rollcast_policy.multi_agent import own_tensors
from rollcast_policy.policy import Policy
from rollcast_proto.config import NETWORK_CODE, Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import HIDDEN, find_secrets, has_secrets, with_secrets, without_secrets
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.runfolder import FORMAT, RunFolder, require_format
from rollcast_runtime.trust import ENV_KEYS, POLICY_KEYS, require_trust
from rollcast_runtime.usercode import find_file, search_folders

_LEARNED = "learned/"


@dataclass
class Learned:
    """What an algorithm has trained besides its policy, such as IQL's critics, for `--init-from`."""

    algorithm: str = ""  # the algorithm's class name, if the file has it
    arrays: dict[str, Array] = field(default_factory=dict)  # named as in a checkpoint


@dataclass(frozen=True)
class SavedPolicy:
    config: Config
    spec: EnvSpec
    steps: int
    origin: str  # the folder that the run was started in, where its relative names resolve
    policy: Policy
    path: Path = Path()  # the file that it was read from
    handover: dict[str, float] = field(default_factory=dict)  # see `Algorithm.handover`
    learned: Learned = field(default_factory=Learned)
    data_sketch: Array = field(default_factory=lambda: np.zeros(0, np.uint32))  # hashes of the episodes

    def to_bytes(self) -> bytes:
        tensors = {name: t.cpu().contiguous().clone() for name, t in own_tensors(self.policy).items()}
        tensors |= {
            _LEARNED + name: torch.tensor(array).contiguous() for name, array in self.learned.arrays.items()
        }
        metadata = {
            "format": str(FORMAT),
            "config": json.dumps(without_secrets(json.loads(_portable(self.config).model_dump_json()))),
            "spec": self.spec.model_dump_json(),
            "steps": str(self.steps),
            "origin": self.origin,
            "handover": json.dumps(self.handover),
            "learned_by": self.learned.algorithm,
            "data_sketch": base64.b64encode(self.data_sketch.astype("<u4").tobytes()).decode(),
        }
        return safetensors.torch.save(tensors, metadata)

    @classmethod
    def read(cls, path: Path) -> "SavedPolicy":
        if path.suffix.lower() == ".zip":
            raise UsageError(
                f"{path} is not a Rollcast policy. If it is a Stable-Baselines3 model, convert it with: "
                f"rollcast import {path} --env ENV --out policy.safetensors"
            )
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
                require_format(int(metadata["format"]), path)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            settings = migrate(json.loads(metadata["config"]), max(1, int(metadata["format"])))
            require_trust(settings, path, Path(metadata["origin"]), POLICY_KEYS)
            _require_code(settings, path, metadata["origin"])
            config = validate(_with_runs_secrets(settings, path))
            steps = int(metadata["steps"])
            spec = EnvSpec.model_validate_json(metadata["spec"])
            handover = TypeAdapter(dict[str, float]).validate_json(metadata.get("handover", "{}"))
            sketch = np.frombuffer(base64.b64decode(metadata.get("data_sketch", "")), "<u4")
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"{path} is not a whole Rollcast policy ({error}). Running the run's training command "
                "again rewrites its last policy from a checkpoint."
            ) from None
        beside = [name for name in tensors if name.startswith(_LEARNED)]
        arrays = {name.removeprefix(_LEARNED): tensors.pop(name).numpy() for name in beside}
        learned = Learned(metadata.get("learned_by", ""), arrays)
        policy = build_policy(config, spec)
        policy.config = with_values(config, Timeline(config).values_at(steps // config.horizon_steps))
        try:
            policy.load_state_dict(tensors)
        except RuntimeError as error:
            raise UsageError(
                f"{path} no longer fits the network from {config.network_code}: {error}"
            ) from None
        return cls(config, spec, steps, metadata["origin"], policy, path, handover, learned, sketch)

    def require_env(self, config: Config) -> None:
        """Raise unless the env of `config` may be built. That may be this file's config, with changes."""
        if not config.env.id:
            raise UsageError(f"{self.path} was trained on a dataset, with no env. Name one with --env.")
        settings = config.model_dump(include={"env"})
        require_trust(settings, self.path, Path(self.origin), ENV_KEYS)
        for key, text in find_secrets(settings):
            if text == HIDDEN:
                raise UsageError(
                    f"{key} is a secret, so {self.path} does not hold it. Give the run's folder instead, "
                    f"or the value, as in --set {key}=VALUE."
                )


def _require_code(settings: Settings, path: Path, origin: str) -> None:
    for reference in (settings.get("algo"), *map(settings.get("policy", {}).get, NETWORK_CODE)):
        file = str(reference).rpartition(":")[0]
        if file.endswith(".py") and not find_file(file, search_folders()):
            raise UsageError(
                f"there is no file {file} in {Path.cwd()}, or in {origin}, where {path} was trained. "
                "That policy's network is built by this file, so copy the file to either folder."
            )


def _with_runs_secrets(settings: Settings, path: Path) -> Any:
    """Restore the secrets from the run's config.toml, if the policy is in a run that can be read."""
    if path.absolute().parent.name == "policies" and has_secrets(settings):
        return with_secrets(settings, find_saved_settings(path.absolute().parents[1]))
    return settings


def _portable(config: Config) -> Config:
    """Save a subclass that keeps a built-in policy as that algorithm, so it loads without its code."""
    maker = inspect.getattr_static(algorithm_class(config.algo), "make_policy")
    for name in BUILT_IN if config.algo not in BUILT_IN else ():
        if inspect.getattr_static(algorithm_class(name), "make_policy") is maker:
            keys: dict[str, Any] = dict.fromkeys(Config.model_fields, True)
            tables = {
                table: set(kind.model_fields) for table, kind in tables_of(algorithm_class(name)).items()
            }
            return validate(config.model_dump(include=keys | tables) | {"algo": name})
    return config


@dataclass
class SourcePolicies:
    """The policies that a run reads while it is opened, for `--init-from` or `--teacher`, by name."""

    places: dict[str, Path] = field(default_factory=dict)  # paths that override the names
    read: dict[str, SavedPolicy] = field(default_factory=dict)  # each policy as it was last read


_sources: ContextVar[SourcePolicies | None] = ContextVar("sources", default=None)


@contextlib.contextmanager
def reading_sources(sources: SourcePolicies) -> Iterator[None]:
    token = _sources.set(sources)
    try:
        yield
    finally:
        _sources.reset(token)


def find_source(name: str | Path) -> Path:
    """Find the file that `--init-from` or `--teacher` names: a policy file, or a run's last policy."""
    return Path(name) if Path(name).is_file() else RunFolder(Path(name)).find_policy()


def read_source(name: str) -> SavedPolicy:
    sources = _sources.get()
    saved = SavedPolicy.read(find_source(sources.places.get(name, name) if sources else name))
    if sources:
        sources.read[name] = saved
    return saved
