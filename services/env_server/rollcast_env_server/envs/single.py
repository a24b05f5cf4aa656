"""A group of ordinary envs: stepping them, resetting them, and rebuilding those that fail."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rollcast_env_server.envs.arrays import HostArrays, finite
from rollcast_env_server.envs.base import ENV_FAULTS, Envs, Outcome, Watch
from rollcast_env_server.envs.offloading import Offload, OffloadedEnv
from rollcast_env_server.factory.atari import LIFE_LOST
from rollcast_env_server.factory.build import Env, build_env, set_attribute
from rollcast_env_server.factory.masks import MaskReader, mask_reader
from rollcast_proto.bounds import padding_to
from rollcast_proto.config import Config, EnvConfig
from rollcast_proto.errors import LateMask, RollcastError
from rollcast_proto.games import MASK
from rollcast_proto.gate import ActionGate
from rollcast_proto.messages import End
from rollcast_proto.packing import (
    EXECUTED,
    LARGEST_REWARD,
    BadValue,
    observation_writer,
    pack_mask,
    pack_reward,
)
from rollcast_proto.spaces import Array, EnvSpec

_NUMBERS = (float, int)


@lru_cache(1)
def _shared_by_spec(spec: EnvSpec) -> tuple[ActionGate, Any]:
    """The action gate and observation writer. A copy for each of many envs would miss the CPU's cache."""
    return ActionGate(spec), observation_writer(spec.observation)


class SingleEnvs(Envs):
    def __init__(
        self, config: Config, spec: EnvSpec, numbers: range, watch: Watch, offload: Offload | None = None
    ) -> None:
        """`offload`, if given, builds each env on its own thread or in its own process."""
        super().__init__(config, spec, numbers, watch, HostArrays())
        self._offload = offload
        self._resets = not config.rollout.whole_episodes
        self._gate, self._write = _shared_by_spec(spec)
        self._heartbeat = watch.heartbeat
        self._envs: list[Any] = [None] * self.count
        self._mask_readers: dict[int, MaskReader] = {}
        self._lives = spec.family == "atari"
        self._reads_info = bool(self.columns or config.env.info_keys or self._lives or not self._resets)

    def build(self) -> Iterator[None]:
        for row in range(self.count):
            with contextlib.suppress(*ENV_FAULTS):
                self._env(row)
            yield

    def start(self, rows: Sequence[int], seeds: Sequence[int], step: int) -> Iterator[None]:
        for row, seed in zip(rows, seeds, strict=True):
            self._trackers[row].finish()
            self._heartbeat[0] = row
            try:
                self._seed(row, seed, step)
            except ENV_FAULTS:
                self._rebuild(row, step)
            yield

    def step(self, actions: Array, step: int, rows: Sequence[int] | None = None) -> Outcome:
        self._shift_stacks()
        rewards = [0.0] * self.count
        outcome = Outcome(rewards)
        unpacked, envs = self._gate(actions, self.masks), self._envs
        frames, write, heartbeat, reads_info = self.frames, self._write, self._heartbeat, self._reads_info
        for row in range(self.count) if rows is None else rows:
            heartbeat[0] = row
            try:
                observation, reward, terminated, truncated, info = envs[row].step(unpacked[row])
                if terminated and self._floats:
                    self._write_terminal(row, observation)
                else:
                    write(frames, row, observation)
                if not (isinstance(reward, _NUMBERS) and -LARGEST_REWARD <= reward <= LARGEST_REWARD):
                    reward = pack_reward(reward)
                rewards[row] = reward
                if reads_info:
                    self._read_info(row, info, terminated or truncated, outcome)
                elif info and MASK in info:
                    self._read_mask(row, info)
                if info and EXECUTED in info:
                    self._note_executed(row, info[EXECUTED], outcome)
                if terminated or truncated:
                    if self.masks is not None and not terminated:
                        self._keep_final_mask(row, partial(self._mask_readers[row], info))
                    self._end(row, End.TERMINATED if terminated else End.TRUNCATED, step, outcome, info)
            except RollcastError:
                raise
            except ENV_FAULTS:
                self._drop_step(row, step, outcome)
        for frame in self._floats:
            if not finite(frame):
                self._drop_non_finite(step, outcome)
        return outcome

    def close(self) -> None:
        for row in range(self.count):
            self._discard(row)

    def _env(self, row: int) -> Env:
        if self._envs[row] is None:
            config, atari, streams = self._env_config(), self._config.atari, self._streams_for(row)
            if self._offload is None:
                env = build_env(config, atari, streams=streams)
            else:
                env = self._offload(self._numbers[row], config, atari, streams, self.child_report)
            self._envs[row] = env
            self._mask_readers[row] = mask_reader(env)
        return self._envs[row]  # type: ignore[no-any-return]

    def _env_config(self) -> EnvConfig:
        """With whole episodes a game truncates at the horizon, so each agent gets a final observation."""
        config, horizon = padding_to(self._spec, self._config.env), self._config.rollout.horizon
        if self._resets or not self._spec.agents:
            return config
        limit = min(config.max_episode_steps or horizon, horizon)
        return config.model_copy(update={"max_episode_steps": limit})

    def _discard(self, row: int) -> None:
        env, self._envs[row] = self._envs[row], None
        if env is not None:
            with contextlib.suppress(Exception):
                env.close()

    def _seed(self, row: int, seed: int, step: int) -> None:
        self.seeds[row], self.seeded_at[row] = seed, step
        if self.changes:
            env = self._env(row)
            setter = env.set_attribute if isinstance(env, OffloadedEnv) else partial(set_attribute, env)
            self._set_attributes(step, setter)
        self._reset(row, seed)

    def _reset(self, row: int, seed: int | None) -> None:
        observation, info = self._env(row).reset(seed=seed)
        self._write(self.frames, row, observation)
        self._require_finite(row)
        self._fill_stacks(row)
        self._read_mask(row, info)

    def _write_terminal(self, row: int, observation: Any) -> None:
        """Keep the previous observation if the terminal one is not finite, as when a simulator diverges."""
        before = [frame[row].copy() for frame in self._floats]
        self._write(self.frames, row, observation)
        for frame, earlier in zip(self._floats, before, strict=True):
            if not finite(frame[row]):
                frame[row] = earlier

    def _read_mask(self, row: int, info: dict[Any, Any]) -> None:
        if self.masks is not None:
            mask = self._mask_readers[row](info)
            self.masks[row] = True if mask is None else pack_mask(self._spec, mask)
        elif self._spec.choices and info.get(MASK) is not None:
            raise LateMask

    def _read_info(self, row: int, info: dict[Any, Any], last: bool, outcome: Outcome) -> None:
        if not last:  # no action follows the last observation, so its mask may well be all false
            self._read_mask(row, info)
            if self._lives and info.get(LIFE_LOST):
                self._mark(row, End.LIFE_LOST, outcome)
        self._trackers[row].add(info)
        if self._spec.agents:
            self._read_game(row, self._envs[row].unwrapped)
        elif self.step_infos:
            self.step_infos.read(row, info)

    def _read_game(self, row: int, game: Any) -> None:
        """Read the agents' rewards and ends, and the `env.step_keys` of those who act next or have ended."""
        self.columns["agent_rewards"][row], self.columns["agent_ends"][row] = game.rewards, game.ends
        if self.step_infos:
            for agent in (*game.moment.ended, *game.moment.acting):
                place = row * len(game.seats) + game.seats[agent].number
                self.step_infos.read(place, game.moment.infos.get(agent) or {})

    def _mark(self, row: int, end: End, outcome: Outcome) -> None:
        if outcome.ends is None:
            outcome.ends = np.zeros(self.count, np.uint8)
        outcome.ends[row] = end

    def _end(self, row: int, end: End, step: int, outcome: Outcome, info: Any) -> None:
        self._require_finite(row)
        self._mark(row, end, outcome)
        outcome.infos[row] = self._episode_info(row, info)
        for final, frame in zip(self.finals, self.frames, strict=True):
            final[row] = frame[row]
        self._faults[row] = 0
        if not self._resets:
            return
        try:
            if step + 1 - self.seeded_at[row] >= self._reseed_steps or self._is_outdated(row, step + 1):
                self._seed(row, self._seed_for(row, step + 1), step + 1)
            else:
                self._reset(row, None)
        except ENV_FAULTS:
            self._rebuild(row, step + 1)

    def _require_finite(self, row: int) -> None:
        for frame in self._floats:
            if not finite(frame[row]):
                raise BadValue("the observation holds a NaN or an infinity")

    def _drop_non_finite(self, step: int, outcome: Outcome) -> None:
        for row in range(self.count):
            try:
                self._require_finite(row)
            except BadValue:
                self._drop_step(row, step, outcome)

    def _drop_step(self, row: int, step: int, outcome: Outcome) -> None:
        outcome.rewards[row] = 0.0
        self._mark(row, End.FAULT, outcome)
        outcome.infos[row] = self._trackers[row].finish()
        self._rebuild(row, step + 1)

    def _rebuild(self, row: int, step: int) -> None:
        """Replace an env. Call this while handling its exception."""
        faults = self._count_fault(row, step)
        while True:
            self._discard(row)
            try:
                return self._seed(row, self._seed_for(row, step, faults), step)
            except ENV_FAULTS:
                faults = self._count_fault(row, step)
