"""What Stable-Baselines3 has saved. Of each pickle in a zip, only the description beside it is read."""

import io
import json
import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollcast_proto.errors import UsageError, missing_extra

_ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ELU": "elu",
    "SiLU": "silu",
    "GELU": "gelu",
}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_DAMAGE = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
)


class Layout(NamedTuple):
    """Where an algorithm keeps its actor."""

    algo: str
    extractor: str
    layers: str
    head: str | None  # None, if it is the last of the layers
    activation: str


_LAYOUTS = {
    "action_net.weight": Layout(
        "ppo", "pi_features_extractor", "mlp_extractor.policy_net", "action_net", "tanh"
    ),
    "actor.mu.weight": Layout("sac", "actor.features_extractor", "actor.latent_pi", "actor.mu", "relu"),
    "q_net.q_net.0.weight": Layout("dqn", "q_net.features_extractor", "q_net.q_net", None, "relu"),
}


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
                self.weights = _tensors(archive, "policy.pth")
                self._variables = _tensors(archive, "pytorch_variables.pth")
        except _DAMAGE as error:
            cause = "it holds more than tensors" if isinstance(error, pickle.UnpicklingError) else error
            raise UsageError(
                f"{path} is not a whole model of Stable-Baselines3 ({cause}). Give the zip from `model.save`."
            ) from None
        self.arguments: dict[str, Any] = self.data.get("policy_kwargs") or {}
        layouts = [layout for name, layout in _LAYOUTS.items() if name in self.weights]
        if not layouts or any(name.startswith("lstm_") for name in self.weights):
            raise self.refusal("is of none of PPO, A2C, DQN, and SAC without gSDE")
        self.layout = layouts[0]
        if self._class_name("features_extractor_class", _EXTRACTORS[0]) not in _EXTRACTORS:
            raise self.refusal("has a features extractor of its own")

    @property
    def activation(self) -> str:
        if not (name := self._class_name("activation_fn", "")):
            return self.layout.activation
        if name not in _ACTIVATIONS:
            raise self.refusal(f"has the activation {name}")
        return _ACTIVATIONS[name]

    @property
    def temperature(self) -> float | None:
        value = self._variables.get("log_ent_coef")
        return None if value is None else math.exp(value.item())

    def layers(self, prefix: str) -> list[tuple[Tensor, Tensor]]:
        """The weights and biases in a `Sequential`, in order."""
        matches = (re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name) for name in self.weights)
        return [
            self.layer(f"{prefix}.{number}") for number in sorted(int(match[1]) for match in matches if match)
        ]

    def layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"].float(), self.weights[f"{name}.bias"].float()

    def refusal(self, why: str) -> UsageError:
        return UsageError(
            f"the model in {self.path} {why}, so it cannot be imported. Play it in Stable-Baselines3, save "
            "its observations and actions in an .npz, and clone them with --algo bc."
        )

    def _class_name(self, key: str, usual: str) -> str:
        """From a description such as `<class 'torch.nn.modules.activation.ReLU'>`."""
        return str(self.arguments[key]).rstrip("'>").rpartition(".")[2] if key in self.arguments else usual


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
    if name != "policy.pth" and name not in archive.namelist():
        return {}
    return dict(torch.load(io.BytesIO(archive.read(name)), "cpu", weights_only=True) or {})


def read_normaliser(path: Path, trusted: bool) -> Any:
    """A saved `VecNormalize`, or None if it leaves the observations alone."""
    if not trusted:
        raise UsageError(
            f"{path} is a pickle, and reading one runs whatever code it names. "
            "If you trust its source, add --trust, or trust=True in Python."
        )
    try:
        from stable_baselines3.common.vec_env import VecNormalize
    except ImportError:
        raise missing_extra("--normaliser", "sb3") from None
    try:
        normaliser = pickle.loads(path.read_bytes())
    except Exception as error:
        raise UsageError(
            f"{path} cannot be read ({error}). Give the file from `VecNormalize.save`."
        ) from None
    if not isinstance(normaliser, VecNormalize):
        raise UsageError(
            f"{path} holds a {type(normaliser).__name__}. Give the file from `VecNormalize.save`."
        )
    return normaliser if normaliser.norm_obs else None
