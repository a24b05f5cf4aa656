"""A policy in one safetensors file, with all that is needed to rebuild it in the file's metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from rollcast_config.settings import merge
from rollcast_policy.build import build_policy
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.runfolder import FORMAT, RunFolder, require_format
from rollcast_runtime.usercode import also_look_in


@dataclass(frozen=True)
class SavedPolicy:
    config: Config
    spec: EnvSpec
    steps: int
    origin: str  # the folder that the run was started in, where its relative names resolve
    policy: Policy

    def to_bytes(self) -> bytes:
        tensors = {name: t.cpu().contiguous().clone() for name, t in self.policy.state_dict().items()}
        metadata = {
            "format": str(FORMAT),
            "config": self.config.model_dump_json(),
            "spec": self.spec.model_dump_json(),
            "steps": str(self.steps),
            "origin": self.origin,
        }
        return safetensors.torch.save(tensors, metadata)

    @classmethod
    def read(cls, path: Path) -> "SavedPolicy":
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
                require_format(int(metadata["format"]), path)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            config = Config.model_validate_json(metadata["config"])
            spec = EnvSpec.model_validate_json(metadata["spec"])
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"{path} is not a whole Rollcast policy ({error}). Running the run's training command "
                "again rewrites its last policy from a checkpoint."
            ) from None
        also_look_in(Path(metadata["origin"]))
        policy = build_policy(config, spec)
        try:
            policy.load_state_dict(tensors)
        except RuntimeError as error:
            raise UsageError(
                f"{path} does not fit the module from policy.factory any more: {error}"
            ) from None
        return cls(config, spec, int(metadata["steps"]), metadata["origin"], policy)


def read_source(init_from: str) -> SavedPolicy:
    """The policy that `init_from` names: a policy file, or a run's last."""
    path = Path(init_from)
    return SavedPolicy.read(path if path.is_file() else RunFolder(path).find_policy())


def with_inherited_network(settings: Settings) -> Settings:
    """A new run's settings, with those that shape the network taken from `init_from` unless they are set."""
    if "init_from" not in settings:
        return settings
    shaping: Any = {"algo": True, "policy": True, "env": {"frame_stack"}, "atari": {"size"}}
    return merge(
        read_source(settings["init_from"]).config.model_dump(include=shaping, exclude_none=True), settings
    )
