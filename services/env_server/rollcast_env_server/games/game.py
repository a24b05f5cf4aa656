"""A PettingZoo env as one Gymnasium env, in the form that `rollcast_proto.games` describes."""

import contextlib
import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast_env_server.games.drivers import BROKEN_CONTRACT, Moment, contract_error, make_driver
from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import LateMask, TooManyItems, UsageError
from rollcast_proto.games import ACTS, FIRST, MASK, STATE, Seat, flat_state
from rollcast_proto.gate import ActionGate
from rollcast_proto.gym_spaces import has_unsorted_choices, parts_of
from rollcast_proto.messages import SUCCESS, End
from rollcast_proto.packing import BadValue, pack_mask, pack_part, pack_reward, pointed_mask, widened
from rollcast_proto.spaces import Array, EnvSpec, Kind, Part


def is_game(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


class Game(gym.Env[Any, Any]):
    """Packs all agents' observations into reused arrays. `moment` has them in the game's own form."""

    def __init__(self, game: Any, config: EnvConfig) -> None:
        if config.frame_stack > 1 or config.add_timestep:
            raise UsageError(
                "env.frame_stack and env.add_timestep do not work with several agents. "
                "Use policy.recurrent, or a PettingZoo wrapper in env.wrappers."
            )
        if not getattr(game, "possible_agents", None):
            raise UsageError("the env must list every agent that can ever join in `possible_agents`.")
        self.game = game
        self.metadata = getattr(game, "metadata", {})
        self.render_mode = getattr(game, "render_mode", None)
        self._limit = config.max_episode_steps
        self._points_at = config.points_at
        self._driver = make_driver(game)
        self.moment = self._driver.reset(seed=0)  # only a reset shows whether the infos have masks
        self._has_state = config.gives_state and _has_state(game)
        state = self._state() if config.gives_state else None
        self.wire_spec = spec = describe_game(game, self.moment, self._driver.turns, state, config)
        self.seats = {agent: Seat(spec, str(agent)) for agent in game.possible_agents}
        self._gates = {agent: ActionGate(seat.spec) for agent, seat in self.seats.items()}
        self._arrays = tuple(np.zeros(part.shape, part.dtype) for part in spec.observation)
        self.rewards = np.zeros(len(spec.agents), np.float32)
        self.ends = np.zeros(len(spec.agents), np.uint8)
        """Each agent's reward and `End` in the last step."""
        self.observation_space = spaces.Tuple(
            spaces.Box(-np.inf, np.inf, part.shape) for part in spec.observation
        )
        self.action_space = spaces.Box(-np.inf, np.inf, spec.action[0].shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Every game gets a seed, since many do not keep their generator from one reset to the next."""
        super().reset(seed=seed)
        self._steps = 0
        self._successes: dict[str, Any] = {}  # each agent's latest, since some end before the game does
        self._playing: set[Any] = set()  # those who have acted, and have not ended
        for array in self._arrays:
            array.fill(array.dtype == bool)
        self._pack(self._driver.reset(int(self.np_random.integers(2**31))))
        if not self.moment.acting:
            raise UsageError(f"{BROKEN_CONTRACT}: after `reset`, `env.agents` must not be empty.")
        return self._arrays, self._info()

    def step(self, action: Array | Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`action` is the packed action of all agents, or maps each acting agent to its own action."""
        if not isinstance(action, Mapping):
            acting = self.moment.acting
            action = {agent: self.unpack(agent, action[self.seats[agent].columns]) for agent in acting}
        self._playing.update(action)
        self._steps += 1
        moment = self._driver.step(action)
        if moment.acting and self._steps == self._limit:
            cut = self._playing - moment.ended.keys()
            moment.ended |= {agent: (End.TRUNCATED, self._driver.observe(agent)) for agent in cut}
            moment.acting = {}
        self._playing -= moment.ended.keys()
        self._pack(moment)
        over = not moment.acting
        truncated = over and any(end is End.TRUNCATED for end, _ in moment.ended.values())
        reward = float(self.rewards.mean(dtype=float))
        return self._arrays, reward, over and not truncated, truncated, self._info()

    def mask(self, agent: Any) -> Array | None:
        seat = self.seats[agent]
        return None if seat.mask_array is None else self._arrays[seat.mask_array][seat.row]

    def unpack(self, agent: Any, wire_action: Array) -> Any:
        return self._gates[agent](wire_action[None], self.mask(agent))[0]

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _pack(self, moment: Moment) -> None:
        self.moment = moment
        turns = self._arrays[-1]
        for array in (turns, self.rewards, self.ends):
            array.fill(0)
        for agent in {*moment.rewards, *moment.acting, *moment.ended} - self.seats.keys():
            raise contract_error(agent, "it is in the game, so it must be in `possible_agents`")
        try:
            for agent, reward in moment.rewards.items():
                self.rewards[self.seats[agent].number] = pack_reward(reward)
            for agent, (end, observation) in moment.ended.items():
                seat = self.seats[agent]
                self.ends[seat.number] = end
                if end is End.TERMINATED:
                    moment.ended[agent] = end, self._write_terminal(seat, observation)
                elif observation is not None:
                    self._write(seat, observation)
                if end is End.TRUNCATED and (mask := self.mask(agent)) is not None:
                    mask[:] = True  # no action follows, so the game may give no usable mask
                    with contextlib.suppress(BadValue):
                        mask[:] = self._mask(seat, observation, moment.infos.get(agent))
            for agent, observation in moment.acting.items():
                seat = self.seats[agent]
                turns[seat.number, ACTS] = 1
                turns[seat.number, FIRST] = agent not in self._playing
                self._write(seat, observation)
                if seat.mask_array is not None:
                    allowed = self._mask(seat, observation, moment.infos.get(agent))
                    self._arrays[seat.mask_array][seat.row] = allowed
                elif seat.spec.choices and _given_mask(None, moment.infos.get(agent)) is not None:
                    raise LateMask
        except BadValue as error:
            raise type(error)(f"for the agent {agent!r}, {error}") from None
        seat = next(iter(self.seats.values()))
        if seat.state_arrays:
            state = {STATE: self._state()}
            for place, part in zip(seat.state_arrays, seat.spec.observation[len(seat.arrays) :], strict=True):
                self._arrays[place][...] = pack_part(part, state)

    def _mask(self, seat: Seat, observation: Any, info: Any) -> Any:
        given = _given_mask(observation, info)
        mask: Any = True if given is None else pack_mask(seat.spec, given)
        for part in seat.spec.observation if self._points_at else ():
            if part.is_pointed_at(self._points_at):
                mask = pack_mask(seat.spec, mask & pointed_mask(part, observation, sum(seat.spec.choices)))
        return mask

    def _write(self, seat: Seat, observation: Any) -> None:
        packed = [pack_part(part, observation) for part in seat.spec.observation[: len(seat.arrays)]]
        if any(own.dtype.kind == "f" and not np.isfinite(own).all() for own in packed):
            raise BadValue("the observation holds a NaN or an infinity")
        for place, own in zip(seat.arrays, packed, strict=True):
            self._arrays[place][seat.row] = own

    def _write_terminal(self, seat: Seat, observation: Any) -> Any:
        """Write a terminated agent's observation. If it is unusable, keep the previous and return None."""
        try:
            self._write(seat, observation)
        except TooManyItems:
            raise
        except (ValueError, TypeError):
            return None
        return observation

    def _state(self) -> Array:
        """A central critic's input: `env.state()`, or else all observations, with zeros for absent agents."""
        if self._has_state:
            return flat_state(self.game.state())
        pieces: list[Any] = []
        for agent in self.game.possible_agents:
            space = self.game.observation_space(agent)
            if not space.is_np_flattenable:
                raise UsageError(
                    f"a central critic cannot join observations of {space}. Give the game a `state()`."
                )
            end, last = self.moment.ended.get(agent, (None, None))
            observation = last if end is End.TRUNCATED else None
            if observation is None and agent in self.game.agents:
                observation = self._driver.observe(agent)
            pieces.append(
                np.zeros(spaces.flatdim(space), spaces.flatten_space(space).dtype)
                if observation is None
                else spaces.flatten(space, observation)
            )
        return flat_state(tuple(pieces))

    def _info(self) -> dict[str, Any]:
        """Each agent's info is under its name, and every key is at the top too, with its mean over agents."""
        infos = {
            str(agent): info for agent, info in self.moment.infos.items() if info and isinstance(info, dict)
        }
        by_key: dict[Any, list[Any]] = {}
        for agent, info in infos.items():
            for key, value in info.items():
                by_key.setdefault(key, []).append(value)
            if SUCCESS in info:
                self._successes[agent] = info[SUCCESS]
        if self._successes:
            by_key[SUCCESS] = list(self._successes.values())
        return {key: _mean(values) for key, values in by_key.items()} | infos


def _mean(values: list[Any]) -> Any:
    """The mean of the agents' info values, or the last agent's value if they are not numbers."""
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value[key] for value in values if key in value]) for key in keys}
    numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
    if numeric and len(set(values)) > 1:
        return sum(sorted(map(float, values))) / len(values)
    return values[-1]


def _has_state(game: Any) -> bool:
    try:
        game.state()
    except NotImplementedError:
        return False
    return True


def _given_mask(observation: Any, info: Any) -> Any:
    holders = (holder for holder in (observation, info) if isinstance(holder, Mapping) and MASK in holder)
    return next(holders, {MASK: None})[MASK]


def describe_game(game: Any, first: Moment, turns: bool, state: Array | None, config: EnvConfig) -> EnvSpec:
    """`state` is an example of what a central critic sees, if there is one."""
    infos_have_masks = any(isinstance(info, Mapping) and MASK in info for info in first.infos.values())
    central = () if state is None else _state_parts(game, state)
    kinds: dict[EnvSpec, list[str]] = {}
    for agent in game.possible_agents:
        try:
            seen = parts_of(game.observation_space(agent), "observation", config)
            action = parts_of(game.action_space(agent), "action")
        except UsageError as error:
            raise UsageError(f"for the agent {agent!r}, {error}") from None
        own = tuple(part for part in seen if not part.is_under(MASK))
        points = any(part.is_pointed_at(config.points_at) for part in own)
        masked = (infos_have_masks or own != seen or points) and any(part.discrete for part in action)
        spec = EnvSpec(family="other", observation=own or seen, action=action, masked=masked)
        spec = spec.changed(unsorted_choices=has_unsorted_choices(game.action_space(agent)))
        kinds.setdefault(spec, []).append(str(agent))
    listed = []
    for spec, agents in kinds.items():
        with contextlib.suppress(BadValue):  # which the first step reports
            observations = [own for agent, own in first.acting.items() if str(agent) in agents]
            spec = reduce(widened, observations, spec)
        listed.append(Kind(agents=tuple(agents), spec=spec.changed(observation=spec.observation + central)))
    names = tuple(map(str, game.possible_agents))
    return EnvSpec(family="other", agents=names, kinds=tuple(listed), turns=turns)


def _state_parts(game: Any, state: Array) -> tuple[Part, ...]:
    space = getattr(game, "state_space", None)
    if not (isinstance(space, spaces.Box) and space.shape == state.shape):
        space = spaces.Box(-np.inf, np.inf, state.shape, np.result_type(np.float32, state.dtype).type)
    [part] = parts_of(spaces.Dict({STATE: space}), "observation")
    return (part.model_copy(update={"central": True}),)
