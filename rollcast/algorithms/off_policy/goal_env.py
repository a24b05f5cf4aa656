"""The learner's copy of a goal env, for testing what the env pays when only its goal is changed."""

import contextlib
import copy
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import takewhile
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rollcast_env_server.envs.infos import StepInfos
from rollcast_env_server.factory.build import build_env, layers, set_attribute
from rollcast_env_server.factory.describe import goal_layer
from rollcast_env_server.factory.masks import mask_reader
from rollcast_learner.data.hindsight import GoalSteps
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.arguments import untagged
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import pack_mask, pack_part, pack_reward, uniform_actions
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec

_Path = tuple[int, tuple[str, ...]]
"""The path to an attribute: the index of a wrapper or the env, and the attribute names from there."""
_COUNTER_FACTOR = 1_000_000


class Trial(NamedTuple):
    played: GoalSteps  # random steps, with the env's own goals
    real: GoalSteps  # the played steps that could be replayed with another goal
    moved: GoalSteps  # those steps relabelled, with the rewards and terminations of the replay


class _Step(NamedTuple):
    achieved: Array
    desired: Array
    next_desired: Array
    infos: Array
    reward: float
    terminated: bool
    action: Array
    inner: Mapping[str, Array]  # the unwrapped goals, from the layer that has `compute_reward`
    rest: list[bytes]  # the other parts of the observation


class GoalEnv:
    def __init__(self, config: Config, spec: EnvSpec, key: str) -> None:
        """`key` is the setting that turns hindsight on, for error messages."""
        self._config = config
        self._spec = spec
        self._key = key
        with self._guarded():
            self._env = build_env(config.env, config.atari)
        weakref.finalize(self, self._env.close)
        self.layers = layers(self._env)
        self.owner = goal_layer(self._env)
        if self.owner is None:
            raise UsageError(
                f"{key} needs the env's compute_reward(achieved, desired, info). Add it, or set it to 0."
            )
        self._inner: dict[str, Array] = {}
        self._last_fault = ""
        self.leaks_goal = False
        """Whether a trial has found that another part of the observation depends on the goal."""
        self.owner.step = partial(_step_and_record_goals, self.owner.step, self._inner)

    def reset(self, seed: int, attributes: Mapping[str, Any] | None = None) -> None:
        with self._guarded():
            for name, value in (attributes or {}).items():
                set_attribute(self._env, name, untagged(value))
            self._env.reset(seed=seed)

    def trial(self, budget: int, length: int) -> Trial:
        """Roll out about `budget` steps in episodes of up to `length`, and replay them with achieved goals.

        Gymnasium has no call that sets a goal, so this finds and sets the attribute that holds it.
        """
        episodes: dict[int, list[_Step]] = {}
        holders: list[set[_Path]] = []
        for seed in range(budget // 10):
            if sum(map(len, episodes.values())) >= budget:
                break
            numbers: dict[_Path, Any] = {}
            if steps := self._roll_out(seed, length, numbers):
                episodes[seed] = steps
                if steps[0].inner and np.array_equal(steps[0].desired, steps[0].next_desired):
                    goal = steps[0].inner["desired_goal"]
                    holders.append({place for place, value in numbers.items() if _same(value, goal)})
        if not episodes:
            raise self._failure(self._last_fault)
        places = sorted(set.intersection(*holders)) if holders else []
        if len(places) > 1 and len({steps[0].desired.tobytes() for steps in episodes.values()}) == 1:
            places = []  # a goal that never varies may equal other numbers by chance
        played = [step for steps in episodes.values() for step in steps]
        pairs: list[tuple[_Step, _Step]] = []
        for seed, steps in episodes.items() if places else ():
            among = played if seed % 3 == 2 else steps  # a missed goal tests other terminations
            repeated = [*self._replay(seed, steps, among[self._random(seed, 1).integers(len(among))], places)]
            if any(real.rest != moved.rest for real, moved in repeated):
                again = self._roll_out(seed, len(steps), {})
                self.leaks_goal |= [own.rest for own in again] == [own.rest for own in steps]
            pairs += repeated
        if all(real.reward == moved.reward for real, moved in pairs):
            none = self._joined(played).take(np.arange(0))  # the attribute that holds the goal was not found
            return Trial(self._joined(played), none, none)
        return Trial(self._joined(played), *map(self._joined, zip(*pairs, strict=True)))

    @contextlib.contextmanager
    def fast_forwarded(self) -> Iterator[None]:
        """Simulate a late stage of a built-in curriculum, by advancing each counter that outlives a reset."""
        first: dict[_Path, Any] = {}
        numbers: dict[_Path, Any] = {}
        for found in (first, numbers):
            self._roll_out(0, 2, found)
        for place, value in numbers.items():
            if np.ndim(value) == np.ndim(before := first.get(place, value)) == 0 and value > before:
                attributes, name = self._holder(place)
                attributes[name] = value * _COUNTER_FACTOR - 1  # its next value is then a round number
        try:
            self._roll_out(0, 2, {})
            yield
        finally:
            for place, value in numbers.items():
                attributes, name = self._holder(place)
                if not np.ndim(value):
                    attributes[name] = value

    def _holder(self, place: _Path) -> tuple[dict[str, Any], str]:
        number, (*path, name) = place
        return vars(reduce(getattr, path, self.layers[number])), name

    def _replay(
        self, seed: int, first: list[_Step], target: _Step, places: list[_Path]
    ) -> Iterator[tuple[_Step, _Step]]:
        """Yield pairs of original and replayed steps, for as long as only the goal differs."""
        goal = target.inner["achieved_goal"]
        second = self._roll_out(seed, len(first), {}, dict.fromkeys(places, goal))
        for real, moved in takewhile(lambda pair: _alike(*pair), zip(first, second, strict=False)):
            kept = _same(moved.inner["desired_goal"], goal)
            following = target.achieved if kept else moved.next_desired
            yield real, moved._replace(desired=target.achieved, next_desired=following, infos=real.infos)
            if not kept:
                return

    def _roll_out(
        self, seed: int, length: int, numbers: dict[_Path, Any], goals: Mapping[_Path, Array] | None = None
    ) -> list[_Step]:
        """Roll out one episode, and put the env's attributes after the reset in `numbers`. Errors end it."""
        steps: list[_Step] = []
        with borrowed_globals(self._random(seed, 2)), contextlib.ExitStack() as undo:
            try:
                observation, info = self._env.reset(seed=seed)
                numbers |= {} if goals else self._numeric_attributes()
                for place, goal in (goals or {}).items():
                    attributes, name = self._holder(place)
                    undo.callback(attributes.__setitem__, name, attributes[name])
                    attributes[name] = _cast_like(attributes[name], goal)
                steps.extend(self._steps(observation, info, self._random(seed, 0), length))
            except Exception:
                self._last_fault = traceback.format_exc()
        return steps

    def _steps(self, observation: Any, info: Any, random: np.random.Generator, count: int) -> Iterator[_Step]:
        spec, read_mask, gate = self._spec, mask_reader(self._env), ActionGate(self._spec)
        infos, desired = StepInfos(self._config.env.step_keys, 1), self._goals(observation)[1]
        others = [part for place, part in enumerate(spec.observation) if place not in (spec.goal_parts or ())]
        action = None
        for _ in range(count):
            masks = pack_mask(spec, read_mask(info))[None] if spec.masked else None
            if action is None or spec.masked or random.random() < 0.5:  # repeated actions explore further
                action = uniform_actions(spec, random, 1, masks)
            observation, reward, terminated, truncated, info = self._env.step(gate(action, masks)[0])
            infos.read(0, info)
            achieved, following = self._goals(observation)
            outcome = infos.values[0].copy(), pack_reward(reward), bool(terminated)
            rest = [pack_part(part, observation).tobytes() for part in others]
            yield _Step(achieved, desired, following, *outcome, action, dict(self._inner), rest)
            if terminated or truncated:
                return
            desired = following

    def _goals(self, observation: Any) -> list[Array]:
        parts = [self._spec.observation[place] for place in self._spec.goal_parts or ()]
        goals = [pack_part(part, observation).astype(part.wire_dtype) for part in parts]
        if not np.isfinite(goals).all():
            raise ValueError("a goal holds a NaN or an infinity")
        return goals

    def _joined(self, steps: Sequence[_Step]) -> GoalSteps:
        achieved, desired, following, infos, *paid = (np.array([s[n] for s in steps]) for n in range(6))
        by_key = dict(zip(self._config.env.step_keys, infos.T, strict=True))
        return GoalSteps(achieved, desired, following, by_key, *paid)

    def _numeric_attributes(self) -> dict[_Path, Any]:
        """Copy the numeric attributes of each layer, and of the objects that it holds, such as a task."""
        found: dict[_Path, Any] = {}
        for number, layer in enumerate(self.layers):
            holders: dict[tuple[str, ...], Any] = {(): layer}
            for name, value in vars(layer).items():
                if not isinstance(value, gym.Env | gym.vector.VectorEnv | gym.Space | type | ModuleType):
                    holders[name,] = value
            for path, holder in holders.items():
                for name, value in getattr(holder, "__dict__", {}).items():
                    if _is_numeric(value):
                        found[number, (*path, name)] = copy.copy(value)
        return found

    def _random(self, seed: int, use: int) -> np.random.Generator:
        return stream(self._config.seed, Purpose.PROBE, use, seed)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with borrowed_globals(self._random(0, 2)):
                yield
        except Exception:
            raise self._failure(traceback.format_exc()) from None

    def _failure(self, trace: str) -> UsageError:
        return UsageError(
            f"{self._key} needs the env's compute_reward, so the learner makes one env too, but that failed:"
            f"\n{trace}Install the env on the learner's host, or set {self._key} to 0."
        )


def _step_and_record_goals(step: Callable[[Any], Any], goals: dict[str, Array], action: Any) -> Any:
    observation, *_ = result = step(action)
    names = ("achieved_goal", "desired_goal")
    if isinstance(observation, Mapping) and all(name in observation for name in names):
        goals |= {name: np.array(observation[name]) for name in names}
    return result


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    items = value if type(value) in (list, tuple) else [value]
    return all(isinstance(item, int | float | np.number) for item in items)


def _same(value: Any, goal: Array) -> bool:
    """Whether the two are equal, or one is the other in float32. A tolerance would blur large coordinates."""
    one, other = np.ravel(value), goal.ravel()
    pairs = (one, other), (one.astype(np.float32), other), (one, other.astype(np.float32))
    return any(np.array_equal(*pair) for pair in pairs)


def _alike(one: _Step, other: _Step) -> bool:
    achieved = (step.inner["achieved_goal"] for step in (one, other))
    return np.array_equal(one.action, other.action) and _same(*achieved)


def _cast_like(old: Any, goal: Array) -> Any:
    new = goal.reshape(np.shape(old)).astype(np.asarray(old).dtype)
    return new if isinstance(old, np.ndarray) else type(old)(new.tolist())
