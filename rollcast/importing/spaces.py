"""A model's spaces, parsed from their descriptions, and matched with an env's."""

import math
import re
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rollcast.importing.archive import Archive
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec, Part

_NUMBER = re.compile(r"(?<![\w.])-?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)")
_DICT_ENTRY = re.compile(r"'([^']*)'[:,] (\w+)\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
_KINDS = {"vector": "Box", "image": "Box", "choice": "Discrete", "bits": "MultiBinary"}
_UNBOUNDED = 1e37


class Space(NamedTuple):
    """A space as the zip describes it. Its arrays are NumPy's printed text, which elides long ones."""

    kind: str  # Box, MultiBinary, or Discrete, which stands for MultiDiscrete too
    shape: tuple[int, ...] = ()
    dtype: str = ""
    low: str = ""
    high: str = ""
    sizes: str = ""

    @property
    def is_image(self) -> bool:
        """Whether Stable-Baselines3 treats it as an image: channels first, and divided by 255."""
        pixels = set(_numbers(self.low)) == {0} and set(_numbers(self.high)) == {255}
        return pixels and self.dtype == "uint8" and len(self.shape) == 3

    def repeats_bounds(self, frames: int) -> bool:
        """Whether each of a flat Box's bounds comes `frames` times in a row, as `VecFrameStack` has them."""
        runs = (np.array(_numbers(text)) for text in (self.low, self.high) if "..." not in text)
        return len(self.shape) != 1 or all(
            len(own) == 1 or np.array_equal(own, own[::frames].repeat(frames)) for own in runs
        )

    def __str__(self) -> str:
        return f"{self.kind} {self.sizes or list(self.shape)} {self.dtype}".strip()


class Placement(NamedTuple):
    """How a model sees the frames of a Box."""

    sources: Array  # in the model's shape, each number's flat index in the stack [frames, *shape]
    new_axis: bool  # the frames lie along an axis of their own, as Gymnasium's wrapper stacks them


def observation_spaces(archive: Archive) -> dict[str, Space]:
    """The spaces by key, in the model's order of concatenation. Without a Dict, the key is ""."""
    described = archive.data["observation_space"]
    if "spaces" not in described:
        return {"": _from_attributes(described)}
    return {key: _from_repr(kind, text) for key, kind, text in _DICT_ENTRY.findall(described["spaces"])}


def action_space(archive: Archive) -> Space:
    return _from_attributes(archive.data["action_space"])


def _from_attributes(described: dict[str, Any]) -> Space:
    shape = _shape(described["_shape" if "_shape" in described else "shape"])
    if "low" in described:
        return Space("Box", shape, *(str(described[name]) for name in ("dtype", "low", "high")))
    if shape and "nvec" not in described:
        return Space("MultiBinary", shape)
    return Space("Discrete", sizes=str(described["nvec" if shape else "n"]))


def _from_repr(kind: str, arguments: str) -> Space:
    if kind == "Box":
        low, high, rest = arguments.split(", ", 2)
        shape, _, dtype = rest.rpartition(", ")
        return Space(kind, _shape(shape), dtype, low, high)
    if kind == "MultiBinary":
        return Space(kind, _shape(arguments))
    return Space(kind.removeprefix("Multi"), sizes=arguments.partition(", ")[0])


def _numbers(text: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(text)]


def _shape(printed: Any) -> tuple[int, ...]:
    return tuple(map(int, _numbers(str(printed))))


def _agrees(printed: str, values: Any, in_order: bool = True) -> bool:
    its, ours = (
        np.ravel(side).astype(float).clip(-_UNBOUNDED, _UNBOUNDED) for side in (_numbers(printed), values)
    )
    if "..." in printed or not in_order:
        return bool(np.isclose(its[:, None], np.unique(ours), 1e-5).any(1).all())
    return its.shape == ours.shape and np.allclose(its, ours, 1e-5)


def require_same_actions(archive: Archive, space: Space, spec: EnvSpec) -> None:
    part = spec.action[0]
    if part.path or space.kind != _KINDS[part.kind]:
        ours = ", ".join(map(str, spec.action))
        raise archive.other_env(f"its actions are {space}, and the env's are of another kind, {ours}")
    if not (_agrees(space.sizes, part.sizes) if space.sizes else space.shape == part.shape):
        raise archive.other_env(f"its actions are {space}, and the env's are {part}")
    if any(part.starts):
        raise archive.refusal("counts its actions from 0, and the env's space has another start")
    if space.kind == "Box":
        if "float" not in part.dtype:
            raise archive.refusal(f"gives fractions for a Box of {part.dtype}, which Rollcast would round")
        for name, its, own in zip(("low", "high"), (space.low, space.high), part.bounds(), strict=True):
            if not _agrees(its, own):
                raise archive.other_env(f"its actions' {name} is {its}, and the env's is {own}")


def require_same_boxes(archive: Archive, spaces: dict[str, Space], given: gym.Space[Any]) -> None:
    """Require the same bounds and dtype, which are a zip's only trace of a scaling wrapper."""
    for key, space in spaces.items():
        if not isinstance(box := given[key] if isinstance(given, gym.spaces.Dict) else given, gym.spaces.Box):
            continue
        bounds = (space.low, box.low), (space.high, box.high)
        if space.dtype != str(box.dtype) or not all(_agrees(*pair, in_order=False) for pair in bounds):
            raise UsageError(
                f"the model in {archive.path} observes {space} from {space.low} to {space.high}, and the env "
                f"gives {box}. If a wrapper scaled its observations, name that in env.wrappers. Gymnasium's "
                "NormalizeObservation cannot be restored, since the zip lacks its statistics. If nothing "
                "scaled them, add --no-normaliser, or normaliser=False in Python."
            )


def place_observation(
    archive: Archive, spaces: dict[str, Space], spec: EnvSpec, frames: int
) -> dict[str, Placement]:
    """How the model sees each part of the env's observation, by key. An env that differs is refused."""
    keys = [part.name for part in spec.observation]
    is_nested = any(part.nesting not in ((), ("dict",)) for part in spec.observation)
    if is_nested or sorted(keys) != sorted(spaces):
        its = ", ".join(f"{key}: {space}".removeprefix(": ") for key, space in spaces.items())
        ours = ", ".join(map(str, spec.observation))
        raise archive.other_env(f"it observes ({its}), and the env gives ({ours})")
    return {part.name: _place_part(archive, spaces[part.name], part, frames) for part in spec.observation}


def _place_part(archive: Archive, space: Space, part: Part, frames: int) -> Placement:
    difference = f"it observes {space}, and the env gives {part}, with env.frame_stack={frames}"
    pixels_differ = (space.dtype == "uint8") != (part.dtype == "uint8")
    if space.kind != _KINDS.get(part.kind) or (pixels_differ and (space.is_image or part.kind == "image")):
        raise archive.other_env(difference)
    if any(part.starts):
        raise archive.refusal(f"counts its observations from 0, and the env's ({part}) have another start")
    if part.kind == "choice":
        if not _agrees(space.sizes, part.sizes * frames):
            raise archive.other_env(difference)
        return Placement(np.arange(sum(part.sizes) * frames), new_axis=True)
    if placement := place(part, frames, space.shape, space.is_image):
        return placement
    needed = math.prod(space.shape) // part.size
    if needed and place(part, needed, space.shape, space.is_image):
        difference += f". If it was trained on a stack of this env's frames, set env.frame_stack={needed}"
    raise archive.other_env(difference)


def place(part: Part, frames: int, shape: tuple[int, ...], is_image: bool = False) -> Placement | None:
    """The way of stacking that gives `shape`, if any does. `VecFrameStack` uses the first or last axis."""
    stack = np.arange(frames * part.size).reshape(frames, *part.shape or (1,))
    axes = (0, -1) if np.argmin(stack.shape[1:]) == 0 else (-1, 0)
    for sources in [*(np.concatenate(list(stack), axis) for axis in axes), stack]:
        new_axis = sources is stack or not part.shape
        if is_image and sources.ndim == 3 and np.argmin(sources.shape):
            sources = np.moveaxis(sources, -1, 0)
        if sources.shape == (shape or (1,)):
            return Placement(sources, new_axis)
    return None
