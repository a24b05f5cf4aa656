"""The zip that Stable-Baselines3 saves. Its pickles are never loaded: their JSON descriptions are read."""

import contextlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollcast_proto.errors import UsageError


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading(), zipfile.ZipFile(path) as archive:
            self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
            self.weights = _tensors(archive, "policy.pth")
            self.variables = _tensors(archive, "pytorch_variables.pth")
            self.policy_class = dict(self.data["policy_class"])
            self.steps = int(self.data.get("num_timesteps", 0))
            arguments = dict(self.data["policy_kwargs"] or {})
            named = "_stable_baselines3_version"
            version = archive.read(named).decode() if named in archive.namelist() else ""
        self.version = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.arguments = {key: value for key, value in arguments.items() if not key.startswith(":")}
        """The model's `policy_kwargs`. A value that JSON cannot hold, such as a class, is its `str`."""

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report any exception in the block as damage to the file."""
        try:
            yield
        except UsageError:
            raise
        except pickle.UnpicklingError:
            raise self.damage("it holds more than tensors") from None
        except Exception as error:
            raise self.damage(f"{type(error).__name__}: {error}") from None

    def flag(self, argument: str, default: bool) -> bool:
        return str(self.arguments.get(argument, default)) not in ("False", "None", "0")

    def damage(self, cause: str) -> UsageError:
        return UsageError(
            f"{self.path} is not a whole model of Stable-Baselines3 ({cause}). "
            "Give the zip from `model.save`."
        )

    def refusal(self, why: str) -> UsageError:
        return UsageError(
            f"the model in {self.path} {why}, so it cannot be imported. Roll it out in Stable-Baselines3, "
            "save its observations and actions in an .npz, and clone them with --algo bc."
        )

    def other_env(self, difference: str) -> UsageError:
        return UsageError(
            f"the model in {self.path} does not fit this env: {difference}. Name its own env, in the same "
            "form: env.kwargs, env.wrappers and env.frame_stack go in --set."
        )


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
    if name not in archive.namelist():
        return {}
    loaded = torch.load(io.BytesIO(archive.read(name)), "cpu", weights_only=True) or {}
    return {str(key): value.detach().double() for key, value in loaded.items() if value is not None}
