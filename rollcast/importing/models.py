"""From a model's actor to a policy that takes the same greedy actions. Its critic is not taken."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agent import Agent
from rollcast.importing.archive import Archive, read_normaliser
from rollcast.run_settings import gather_settings, resolve_for_env
from rollcast_config.settings import merge
from rollcast_policy.build import build_policy
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_policy.policy import Policy
from rollcast_policy.saved import SavedPolicy
from rollcast_policy.weights import mismatch
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Part

Layer = tuple[Tensor, Tensor]


def import_model(
    model: str | Path,
    env: str | Callable[..., Any],
    out: str | Path | None = None,
    *,
    normaliser: str | Path | None = None,
    config: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
) -> Agent:
    """The agent of a zip from Stable-Baselines3, which is also saved as `out`.

    `normaliser` is its saved `VecNormalize`, which needs `trust`. `config` says what form the env had.
    """
    archive = Archive(Path(model))
    statistics = None if normaliser is None else read_normaliser(Path(normaliser), trust)
    layers = archive.layers(archive.layout.layers)
    head = layers.pop() if archive.layout.head is None else archive.layer(archive.layout.head)
    settings = merge(gather_settings(env, config), _network(archive, layers, statistics))
    resolved, spec = resolve_for_env(settings, cuda=False)
    if spec.agents:
        raise UsageError(f"{model} acts for one agent, but {resolved.env.id} has several.")
    policy = build_policy(resolved, spec, initialise=True)
    _fill_actor(archive, policy, [*layers, head])
    if statistics is not None:
        _fill_statistics(archive, policy, statistics)
    handover = {"ppo.start_entropy": 0.25} if resolved.algo == "dqn" else {}
    if archive.temperature:
        handover["sac.initial_alpha"] = archive.temperature
    steps = int(archive.data.get("num_timesteps", 0))
    agent = Agent(SavedPolicy(resolved, spec, steps, str(Path.cwd()), policy, handover=handover))
    if out is not None:
        agent.save(out)
    return agent


def _network(archive: Archive, layers: list[Layer], statistics: Any) -> Settings:
    algo = archive.layout.algo
    widths = {len(tensor) for name, tensor in archive.weights.items() if name.endswith(".linear.0.bias")}
    squash = algo == "sac" or bool(archive.arguments.get("squash_output"))
    policy = {
        "hidden": [len(bias) for _, bias in layers],
        "activation": archive.activation,
        "layer_norm": False,
        "picture_features": max(widths, default=0),
        "squash": squash,
        "scale_actions": squash,
        "robust_scaling": False,
        "normalize_obs": statistics is not None,
        "clip_obs": 10.0 if statistics is None else min(float(statistics.clip_obs), 1e30),
        "normalize_pixels": False,
        "convolve_floats": False,
        "critic_only": [],
    }
    if algo == "sac":
        policy["critic_hidden"] = [256, 256]
    return {"algo": algo, "policy": policy, "dqn": {"dueling": False}}


@torch.no_grad()
def _fill_actor(archive: Archive, policy: Policy, layers: list[Layer]) -> None:
    actor = policy.parts_to_fill()
    assert actor is not None
    _require_same_actions(archive, policy)
    own = actor.tensors()
    its: dict[str, Tensor] = {}
    blocks = {}  # by part, its columns of the first layer
    for place, part in enumerate(policy.spec.observation):
        if policy.config.policy.convolves(part):
            its |= _convolutions(archive, policy, part, f"encoder.parts.{place}")
            blocks[part] = torch.arange(policy.config.policy.picture_features)
        else:
            blocks[part] = _flat_order(part, policy.inputs.shapes[place], policy.config.env.frame_stack)
    first, bias = layers[0]
    if first.shape[1] != (width := sum(map(len, blocks.values()))):
        raise _other_env(archive, policy, f"it takes {first.shape[1]} inputs, and the env gives {width}")
    layers[0] = _reordered(archive, first, blocks), bias
    for number, (weight, bias) in enumerate(layers[:-1]):
        its |= {f"hidden.{number}.weight": weight, f"hidden.{number}.bias": bias}
    its["weight"], its["bias"] = layers[-1]
    if policy.spec.action[0].kind == "bits":  # it has a logit for each, and we have one for each value
        for name in ("weight", "bias"):
            its[name] = torch.stack([torch.zeros_like(its[name]), its[name]], 1).flatten(0, 1)
    if difference := mismatch(own, its):
        raise _other_env(archive, policy, difference)
    for name, tensor in own.items():
        tensor.copy_(its[name])
    if actor.log_std is not None:
        learned = archive.weights.get("log_std", torch.zeros(()))
        actor.log_std.copy_(learned if learned.ndim == 1 else torch.tensor(math.log(0.2)))


def _convolutions(archive: Archive, policy: Policy, part: Part, ours: str) -> dict[str, Tensor]:
    """Its dense layer reads the channels one after another, and ours reads them pixel by pixel."""
    prefix = f"{archive.layout.extractor}.extractors.{part.name}" if part.path else archive.layout.extractor
    if f"{prefix}.linear.0.weight" not in archive.weights:
        raise _other_env(archive, policy, "it has no CNN for the env's picture")
    convolutions, (weight, bias) = archive.layers(f"{prefix}.cnn"), archive.layer(f"{prefix}.linear.0")
    if not archive.arguments.get("normalize_images", True):
        convolutions[0] = convolutions[0][0] * (part.high[0] or 1), convolutions[0][1]
    by_pixel = weight.unflatten(1, (len(convolutions[-1][1]), -1)).transpose(1, 2).flatten(1)
    tensors = {f"{ours}.dense.weight": by_pixel, f"{ours}.dense.bias": bias}
    for number, (weight, bias) in enumerate(convolutions):
        tensors |= {f"{ours}.layers.{number}.weight": weight, f"{ours}.layers.{number}.bias": bias}
    return tensors


def _flat_order(part: Part, shape: tuple[int, ...], frames: int) -> Tensor:
    """For each of our inputs from this part, its place in the model, which stacks along the last axis."""
    places = torch.arange(math.prod(shape))
    if part.kind != "vector" or len(part.shape) < 2:
        return places
    return places.view(*part.shape[:-1], frames, part.shape[-1]).movedim(-2, 0).flatten()


def _reordered(archive: Archive, weight: Tensor, blocks: Mapping[Part, Tensor]) -> Tensor:
    """The model has a Dict's parts in the order of its space, and we have them sorted."""
    described = str(archive.data.get("observation_space", {}).get("spaces", ""))
    in_its_order = sorted(blocks, key=lambda part: described.find(repr(part.name)))
    columns = dict(
        zip(in_its_order, weight.split([len(blocks[part]) for part in in_its_order], 1), strict=True)
    )
    for part in blocks:
        if part.kind == "vector" and part.dtype == "uint8" and len(part.shape) == 3:
            raise archive.refusal(f"may take the small grid ({part}) for a picture")
    return torch.cat([columns[part][:, order] for part, order in blocks.items()], 1)


def _require_same_actions(archive: Archive, policy: Policy) -> None:
    """Other bounds would silently give other actions."""
    space = archive.data.get("action_space", {})
    if ("low" in space) != bool(policy.spec.continuous):
        raise _other_env(archive, policy, "its actions are of another kind")
    for name, ours in zip(
        ("low", "high"), policy.spec.action_bounds() if "low" in space else (), strict=False
    ):
        its = np.array(re.findall(r"-?(?:inf|\d[\d.]*(?:e[-+]?\d+)?)", str(space[name])), float)
        finite = np.isfinite(ours)
        if its.shape == ours.shape and not np.allclose(its[finite], ours[finite], 1e-4):
            raise _other_env(archive, policy, f"its actions' {name} is {its}, and the env's is {ours}")


def _fill_statistics(archive: Archive, policy: Policy, statistics: Any) -> None:
    frames = policy.config.env.frame_stack
    for part, module in zip(policy.spec.observation, policy.inputs.parts, strict=True):
        moments = (
            statistics.obs_rms.get(part.name) if isinstance(statistics.obs_rms, dict) else statistics.obs_rms
        )
        if (moments is None) == isinstance(module, Normaliser):
            raise archive.refusal("has a VecNormalize of pictures, or of only some of its Boxes")
        if moments is None or not isinstance(module, Normaliser):
            continue
        if moments.mean.size not in (part.size, frames * part.size):
            raise UsageError(f"the normaliser is for {moments.mean.size} numbers, but the env gives {part}.")
        for buffer, values in (
            (module.mean, moments.mean),
            (module.deviation, np.sqrt(moments.var + statistics.epsilon)),
        ):
            flat = torch.tensor(values).flatten()
            stacked = len(flat) > part.size
            flat = flat[_flat_order(part, buffer.shape, frames)] if stacked else flat.repeat(frames)
            buffer.copy_(flat.view(buffer.shape))


def _other_env(archive: Archive, policy: Policy, difference: str) -> UsageError:
    return UsageError(
        f"the model in {archive.path} does not fit {policy.config.env.id}, which has {policy.spec}: "
        f"{difference}. Name its own env, in the same form: env.kwargs, env.wrappers and env.frame_stack go "
        "in --set."
    )
