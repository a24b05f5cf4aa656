"""A model's actor as plain layers. Any unknown class, argument or tensor is refused."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from rollcast.importing.archive import Archive

Layer = tuple[Tensor, Tensor]
"""A weight and a bias."""


class _Family(NamedTuple):
    """Where one family of Stable-Baselines3 policies keeps its actor."""

    algo: str  # the Rollcast algorithm that it is imported as
    extractor: str
    layers: tuple[str, ...]  # a `Sequential` or a `Linear` each, from the features to the actions
    activation: str  # the default
    unused: str  # matches the tensors that no greedy action depends on


_ACTOR_CRITIC = _Family(
    "ppo",
    "features_extractor",
    ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    "Tanh",
    r"(mlp_extractor\.)?value_net\.|(vf|sde)_features_extractor\.|log_std$",
)
_SOFT_ACTOR = _Family(
    "sac",
    "actor.features_extractor",
    ("actor.latent_pi", "actor.mu"),
    "ReLU",
    r"(critic|critic_target|actor_target)\.|actor\.(log_std|sde_features_extractor)\b",
)
_ARS = _Family("ppo", "features_extractor", ("action_net",), "ReLU", r"$")
_DQN = _Family("dqn", "q_net.features_extractor", ("q_net.q_net",), "ReLU", r"q_net_target\.")
_QR_DQN = _Family(
    "dqn", "quantile_net.features_extractor", ("quantile_net.quantile_net",), "ReLU", r"quantile_net_target\."
)
_FAMILIES = {
    "stable_baselines3.common.policies": _ACTOR_CRITIC,
    "stable_baselines3.sac.policies": _SOFT_ACTOR,
    "stable_baselines3.td3.policies": _SOFT_ACTOR,
    "stable_baselines3.dqn.policies": _DQN,
    "sb3_contrib.common.maskable.policies": _ACTOR_CRITIC,
    "sb3_contrib.tqc.policies": _SOFT_ACTOR,
    "sb3_contrib.crossq.policies": _SOFT_ACTOR,
    "sb3_contrib.qrdqn.policies": _QR_DQN,
    "sb3_contrib.ars.policies": _ARS,
}

_KNOWN_ARGUMENTS = {
    # These are read.
    *("activation_fn", "batch_norm_eps", "features_extractor_class", "n_quantiles", "normalize_images"),
    *("squash_output", "use_sde", "with_bias"),
    # The tensors show these.
    *("batch_norm", "clip_mean", "features_extractor_kwargs", "net_arch", "share_features_extractor"),
    # These change only training or sampling.
    *("batch_norm_momentum", "full_std", "log_std_init", "n_critics", "optimizer_class", "optimizer_kwargs"),
    *("ortho_init", "renorm_warmup_steps", "sde_net_arch", "use_expln"),
}
_ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ELU": "elu",
    "SiLU": "silu",
    "GELU": "gelu",
}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")


class Network:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._family = family = _family_of(archive)
        self._unread = {
            name: own for name, own in archive.weights.items() if not re.match(family.unused, name)
        }
        self._require_known_arguments()
        self.algo = family.algo
        self.activation = self._activation()
        self.squashes, self.rescales = self._bounding()
        """Whether Box actions are squashed by tanh, and whether ±1 is then rescaled to their bounds."""
        self.cnns = self._cnns()
        """A Nature CNN's three convolutions and dense layer, by observation key ("" without a Dict)."""
        self.layers = self._dense_layers()
        """The hidden layers, and then the one that gives the actions' means, logits or values."""
        if self._unread:
            raise archive.refusal(f"has the tensor {min(self._unread)}, which is of no layer Rollcast knows")

    def _require_known_arguments(self) -> None:
        archive = self._archive
        if unknown := sorted(archive.arguments.keys() - _KNOWN_ARGUMENTS):
            raise archive.refusal(f"has {unknown[0]} in its policy_kwargs, which Rollcast does not know")
        known = [f"<class 'stable_baselines3.common.torch_layers.{name}'>" for name in _EXTRACTORS]
        if (extractor := archive.arguments.get("features_extractor_class", known[0])) not in known:
            raise archive.refusal(f"has a features extractor of its own, {extractor}")

    def _activation(self) -> str:
        known = {f"<class 'torch.nn.modules.activation.{name}'>": own for name, own in _ACTIVATIONS.items()}
        if (given := self._archive.arguments.get("activation_fn")) is None:
            return _ACTIVATIONS[self._family.activation]
        if str(given) not in known:
            raise self._archive.refusal(
                f"has the activation {given}, which is none of torch's {', '.join(_ACTIVATIONS)}"
            )
        return known[given]

    def _bounding(self) -> tuple[bool, bool]:
        archive = self._archive
        gsde = archive.flag("use_sde", bool(archive.data.get("use_sde")))
        if self._family is _SOFT_ACTOR:
            if gsde and "actor.mu.weight" not in archive.weights:
                raise archive.refusal("uses gSDE, and clips its mean action by clip_mean before the tanh")
            return True, True
        if self._family is _ARS:
            linear = "ARSLinearPolicy" in str(archive.policy_class.get("__init__"))
            asked = archive.flag("squash_output", not linear)
            # Before 1.7, the MLP ends in tanh whatever was asked for.
            return asked or (not linear and archive.version < (1, 7)), asked
        if (asked := archive.flag("squash_output", False)) and not gsde:
            raise archive.refusal("has squash_output without gSDE, so its actions can exceed their bounds")
        return asked, asked

    def _cnns(self) -> dict[str, list[Layer]]:
        extractor = self._family.extractor
        if any(
            name.startswith(f"pi_{extractor}.") for name in self._unread
        ):  # from 1.7 on, it has both names
            self._unread = {name: own for name, own in self._unread.items() if not name.startswith(extractor)}
            extractor = f"pi_{extractor}"
        pattern = rf"({re.escape(extractor)}(?:\.extractors\.([^.]+))?)\.cnn\.0\.weight"
        found = [match for name in self._unread if (match := re.fullmatch(pattern, name))]
        return {
            match[2] or "": [
                *(self._layer(f"{match[1]}.cnn.{number}", 4) for number in (0, 2, 4)),
                self._layer(f"{match[1]}.linear.0"),
            ]
            for match in found
        }

    def _dense_layers(self) -> list[Layer]:
        """CrossQ's BatchRenorm is affine outside training, so it is folded into the layer after it."""
        layers: list[Layer] = []
        scale = shift = None
        for prefix in self._family.layers:
            for name in self._modules(prefix):
                if f"{name}.ra_mean" in self._unread:
                    scale, shift = self._renorm(name)
                    continue
                weight, bias = self._layer(name)
                if scale is not None and shift is not None:
                    weight, bias, scale = weight * scale, bias + weight @ shift, None
                layers.append((weight, bias))
        if self._family is _QR_DQN:  # it ranks the actions by the mean of their quantiles
            quantiles = int(self._archive.arguments.get("n_quantiles", 200))
            weight, bias = (own.unflatten(0, (quantiles, -1)).mean(0) for own in layers[-1])
            layers[-1] = weight, bias
        return layers

    def _modules(self, prefix: str) -> list[str]:
        """A `Linear`, or a `Sequential`'s modules with tensors. An activation follows each linear one."""
        names, number = [], 0
        while {f"{prefix}.{number}.ra_mean", f"{prefix}.{number}.weight"} & self._unread.keys():
            names.append(f"{prefix}.{number}")
            number += 1 if f"{names[-1]}.ra_mean" in self._unread else 2
        return names or [prefix] * (prefix == self._family.layers[-1])

    def _renorm(self, name: str) -> tuple[Tensor, Tensor]:
        mean, variance, scale, bias = (
            self._take(f"{name}.{own}", 1) for own in ("ra_mean", "ra_var", "scale", "bias")
        )
        self._take(f"{name}.steps", 0)
        scale = scale / (variance + float(self._archive.arguments.get("batch_norm_eps", 1e-3))).sqrt()
        return scale, bias - scale * mean

    def _layer(self, name: str, axes: int = 2) -> Layer:
        weight = self._take(f"{name}.weight", axes)
        if self._family is _ARS and f"{name}.bias" not in self._unread:
            return weight, torch.zeros(len(weight), dtype=weight.dtype)
        return weight, self._take(f"{name}.bias", 1)

    def _take(self, name: str, axes: int) -> Tensor:
        if (tensor := self._unread.pop(name, None)) is None:
            raise self._archive.damage(f"it lacks the tensor {name}")
        if tensor.ndim != axes:
            raise self._archive.refusal(f"has the tensor {name}, which is of no layer Rollcast knows")
        if not tensor.isfinite().all():
            raise self._archive.damage(f"its {name} holds a NaN or an infinity")
        return tensor


def _family_of(archive: Archive) -> _Family:
    module = str(archive.policy_class.get("__module__", "an unknown module"))
    if module == "sb3_contrib.common.recurrent.policies":
        raise archive.refusal("is recurrent")
    if module not in _FAMILIES:
        raise archive.refusal(f"has a policy class of its own, from {module}")
    return _FAMILIES[module]
