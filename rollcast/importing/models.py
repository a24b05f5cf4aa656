"""Converting a model's actor to a policy with the same greedy actions. The critic is not imported."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rollcast.agent import Agent
from rollcast.importing.archive import Archive
from rollcast.importing.networks import Layer, Network
from rollcast.importing.normalisers import Statistics, read_statistics, require_no_normaliser
from rollcast.importing.spaces import (
    Placement,
    Space,
    action_space,
    observation_spaces,
    place,
    place_observation,
    require_same_actions,
    require_same_boxes,
)
from rollcast.run_settings import first_look, gather_settings
from rollcast_config.resolve import resolve
from rollcast_config.settings import merge
from rollcast_env_server.factory.build import build_env
from rollcast_policy.build import build_policy
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_policy.policy import Policy
from rollcast_policy.saved import SavedPolicy
from rollcast_policy.weights import mismatch
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec, Part, image_layout


def import_model(
    model: str | Path,
    env: str | Callable[..., Any],
    out: str | Path | None = None,
    *,
    normaliser: str | Path | Literal[False] | None = None,
    config: Mapping[str, Any] | str | Path | None = None,
    trust: bool = False,
) -> Agent:
    """Convert a Stable-Baselines3 or sb3-contrib model to a Rollcast agent, as `rollcast import` does.

    The agent's greedy actions equal the model's deterministic ones. Only the actor is imported.

    Args:
        model: The zip from `model.save`.
        env: The env that the model was trained on: an id, `file.py:factory`, or a callable.
        out: A policy file in which to save the agent.
        normaliser: The file from `VecNormalize.save`, or False if the observations were not normalised.
            False also accepts an env whose observation bounds or dtype differ from the model's.
        config: Settings that recreate the training env, such as `env.kwargs`, `env.wrappers` and
            `env.frame_stack`, as a nested dictionary or a file.
        trust: Allow reading `normaliser`, which is a pickle.

    Returns:
        The imported agent.
    """
    archive = Archive(Path(model))
    with archive.reading():
        network, spaces = Network(archive), observation_spaces(archive)
        action = action_space(archive)
        if normaliser is None:
            require_no_normaliser(archive, spaces, network.algo != "ppo")
    statistics = read_statistics(Path(normaliser), trust) if normaliser else None

    settings, report = first_look(merge(gather_settings(env, config), _settings(network, spaces, statistics)))
    spec = report.spec
    if spec.agents:
        raise UsageError(f"{model} acts for one agent, but {settings['env']['id']} has several.")
    require_same_actions(archive, action, spec)
    resolved = resolve(settings, spec, cuda=False, inspected=report)
    scales = _scales(archive, statistics, spec, resolved.env.frame_stack) if statistics else {}
    placements = place_observation(archive, spaces, spec, resolved.env.frame_stack)
    if normaliser is None:
        with contextlib.closing(build_env(resolved.env, resolved.atari)) as made:
            require_same_boxes(archive, spaces, made.observation_space)
    if (frames := resolved.env.frame_stack) > 1:
        padding = settings["env"].get("frame_padding") or _padding(archive, spaces, spec, placements, frames)
        padding = _zeros_before_scaling(archive, spec, scales) if padding == "zeros" else padding
        settings = merge(settings, {"env": {"frame_padding": padding}})
        resolved = resolve(settings, spec, cuda=False, inspected=report)

    policy = build_policy(resolved, spec, initialise=True)
    with archive.reading():
        _fill_actor(archive, network, spaces, placements, policy)
        handover = {"ppo.start_entropy": 0.25} if network.algo == "dqn" else {}
        if "log_ent_coef" in archive.variables and (alpha := archive.variables["log_ent_coef"].exp().item()):
            handover["sac.initial_alpha"] = alpha
    for part, module in zip(spec.observation, policy.inputs.parts, strict=True):
        if isinstance(module, Normaliser):
            for buffer, values in zip((module.mean, module.deviation), scales[part.name], strict=True):
                buffer.copy_(torch.from_numpy(np.resize(values, buffer.shape)))
    agent = Agent(SavedPolicy(resolved, spec, archive.steps, str(Path.cwd()), policy, handover=handover))
    if out is not None:
        agent.save(out)
    return agent


def _settings(network: Network, spaces: dict[str, Space], statistics: Statistics | None) -> Settings:
    """Every key that shapes an actor is set, so that neither a preset nor the user's config changes it."""
    policy = {
        "hidden": [len(bias) for _, bias in network.layers[:-1]],
        "activation": network.activation,
        "picture_features": max((len(layers[-1][1]) for layers in network.cnns.values()), default=0),
        "squash": network.squashes,
        "scale_actions": network.rescales,
        "normalize_obs": statistics is not None,
        "clip_obs": statistics.clip if statistics else 10.0,
        "convolve_floats": any(key in network.cnns and not own.is_image for key, own in spaces.items()),
        "convolve_tables": False,
        "embed_choices": False,
        "layer_norm": False,
        "normalize_pixels": False,
        "raw_inputs": False,
        "robust_scaling": False,
        "recurrent": "none",
        "critic_only": [],
        "factory": None,
        "head": None,
        "points_at": None,
    }
    if network.algo == "sac":
        policy["critic_hidden"] = [256, 256]
    return {"algo": network.algo, "policy": policy, "dqn": {"dueling": False, "prior": False}}


def _scales(archive: Archive, statistics: Statistics, spec: EnvSpec, frames: int) -> dict[str, Array]:
    """Each key's means and standard deviations, as [2, size of a frame] or [2, size of a stack]."""
    parts, scales = {part.name: part for part in spec.observation}, {}
    for key, (mean, deviation) in statistics.scales.items():
        if (part := parts.get(key)) and part.kind == "image":
            raise archive.refusal("has a VecNormalize of images")
        if not part or not (placement := place(part, 1, mean.shape) or place(part, frames, mean.shape)):
            raise archive.other_env(
                f"the normaliser is for {key or 'an observation'} of the shape {list(mean.shape)}, and the "
                f"env has {spec}, with env.frame_stack={frames}"
            )
        scales[key] = np.stack([mean.ravel(), deviation.ravel()])[:, placement.sources.ravel().argsort()]
    if left_out := [key for key, part in parts.items() if part.kind == "vector" and key not in scales]:
        raise archive.refusal(f"has a VecNormalize of only some of its Boxes, without {left_out[0]}")
    return scales


def _padding(
    archive: Archive, spaces: dict[str, Space], spec: EnvSpec, placements: dict[str, Placement], frames: int
) -> str:
    """Infer `env.frame_padding`: zeros for `VecFrameStack`, the first frame for Gymnasium's wrapper."""
    # Stable-Baselines3's Atari frames have an axis for their one channel, and Rollcast's have none.
    own_axis = spec.family != "atari" and any(placement.new_axis for placement in placements.values())
    grey = own_axis and all(len(part.shape) == 2 and part.image_shape for part in spec.observation)
    flattened = not own_axis and not all(space.repeats_bounds(frames) for space in spaces.values())
    if grey or flattened:
        raise UsageError(
            f"the model in {archive.path} does not show how its frames were stacked. Set "
            "env.frame_padding=zeros if by VecFrameStack, or first if by Gymnasium's FrameStackObservation."
        )
    return "first" if own_axis else "zeros"


def _zeros_before_scaling(archive: Archive, spec: EnvSpec, scales: dict[str, Array]) -> str | list[float]:
    """The padding in raw units. If frames were normalised before stacking, zeros stand for the means."""
    boxes = [part for part in spec.observation if part.name in scales]
    if not any(scales[part.name].shape[1] == part.size for part in boxes):
        return "zeros"
    if coarse := [part for part in boxes if part.dtype not in ("float32", "float64")]:
        raise archive.refusal(f"pads its stack with the means of ({coarse[0]}), which that dtype cannot hold")
    return [mean for part in boxes for mean in scales[part.name][0].tolist()]


@torch.no_grad()
def _fill_actor(
    archive: Archive,
    network: Network,
    spaces: dict[str, Space],
    placements: dict[str, Placement],
    policy: Policy,
) -> None:
    config, parts = policy.config, policy.spec.observation
    (first, first_bias), *later = network.layers
    features = config.policy.picture_features
    widths = [features if key in network.cnns else placements[key].sources.size for key in spaces]
    columns = dict(zip(spaces, first.split(widths, 1), strict=True))
    layers: dict[str, Layer] = {}
    for number, part in enumerate(parts):
        key, sources = part.name, placements[part.name].sources
        _require_same_encoder(archive, config, part, sources, key in network.cnns)
        # The two libraries may scale images differently, so the first layer's weights absorb the ratio.
        gain = (part.high[0] or 1) if part.kind == "image" else 1
        gain /= 255 if spaces[key].is_image and archive.flag("normalize_images", True) else 1
        if key in network.cnns:
            layers |= _convolutions(network.cnns[key], gain, f"encoder.parts.{number}")
        elif part.kind != "choice":
            columns[key] = gain * columns[key][:, sources.ravel().argsort()[_own_sources(config, part)]]
    *hidden, (weight, bias) = (torch.cat([columns[part.name] for part in parts], 1), first_bias), *later
    layers |= {f"hidden.{number}": layer for number, layer in enumerate(hidden)}
    if policy.spec.action[0].kind == "bits":  # the model has one logit per bit, and Rollcast has two
        weight, bias = (torch.stack([torch.zeros_like(own), own], 1).flatten(0, 1) for own in (weight, bias))

    tensors: dict[str, Tensor] = {"weight": weight, "bias": bias}
    for name, (weight, bias) in layers.items():
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    actor = policy.parts_to_fill()
    assert actor is not None
    if difference := mismatch(actor.tensors(), tensors):
        raise archive.damage(f"its tensors do not fit its spaces: {difference}")
    for name, tensor in actor.tensors().items():
        tensor.copy_(tensors[name])
    if actor.log_std is not None:
        learned = archive.weights.get("log_std", torch.zeros(()))
        actor.log_std.copy_(learned if learned.ndim == 1 else torch.tensor(math.log(0.2)))


def _own_sources(config: Config, part: Part) -> Array:
    """For each number that Rollcast's encoder reads, its flat index in the stack [frames, *shape]."""
    stack = np.arange(config.env.frame_stack * part.size).reshape(-1, *part.shape)
    layout = image_layout(part.shape)
    moves_channels = layout and layout[2] and (part.kind == "image" or config.policy.convolves(part))
    return (np.moveaxis(stack, -1, -3) if moves_channels else stack).ravel()


def _require_same_encoder(archive: Archive, config: Config, part: Part, sources: Array, cnn: bool) -> None:
    if config.policy.convolves(part) and not cnn:
        raise archive.refusal(f"flattens ({part}) with no CNN, where Rollcast would convolve it")
    if cnn and not (
        config.policy.convolves(part) and np.array_equal(sources.ravel(), _own_sources(config, part))
    ):
        raise archive.refusal(f"convolves ({part}) as {list(sources.shape)}, along other axes than Rollcast")


def _convolutions(cnn: list[Layer], gain: float, prefix: str) -> dict[str, Layer]:
    """The CNN's layers under Rollcast's names. The dense layer's inputs are reordered to channels-last."""
    (first, first_bias), second, third, (dense, dense_bias) = cnn
    by_pixel = dense.unflatten(1, (len(third[1]), -1)).transpose(1, 2).flatten(1)
    layers = {"layers.0": (gain * first, first_bias), "layers.1": second, "layers.2": third}
    return {f"{prefix}.{name}": own for name, own in (layers | {"dense": (by_pixel, dense_bias)}).items()}
