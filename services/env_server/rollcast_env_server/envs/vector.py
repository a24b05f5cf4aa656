"""A group that is one `gymnasium.vector.VectorEnv`, in any autoreset mode."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast_env_server.envs.arrays import arrays_for, finite
from rollcast_env_server.envs.base import ENV_FAULTS, Envs, Outcome, Watch
from rollcast_env_server.factory.atari import LIFE_LOST
from rollcast_env_server.factory.batches import LOGGED, EnvBatch, FromTorch, info_of, is_per_env, to_arrays
from rollcast_env_server.factory.build import build_batch, find_wrapper, set_attribute
from rollcast_proto.config import Config
from rollcast_proto.errors import LateMask, NoSuchAttribute, RollcastError
from rollcast_proto.games import MASK
from rollcast_proto.messages import SUCCESS, End
from rollcast_proto.packing import EXECUTED, BadValue, pack_part
from rollcast_proto.restart import MAX_REPLAY_STEPS
from rollcast_proto.spaces import Array, EnvSpec

LEAST_STEPS = 2048
LEAST_EPISODES = 8
"""A vector env with one seed is reseeded once each of its envs has had this many steps and episodes.
That keeps replays short, and cuts few episodes."""

HUGE_LOG_BYTES = 1 << 25
LEAST_EPISODES_OF_HUGE_LOG = 2
"""The learner keeps every action since the seeding, so very many envs wait for fewer episodes."""

_ENDS = np.array([End.NONE, End.TRUNCATED, End.TERMINATED], np.uint8)


class VectorEnvs(Envs):
    def __init__(self, config: Config, spec: EnvSpec, numbers: range, watch: Watch, gpu: Any = None) -> None:
        """`gpu` is the device, if the simulator and the policy share one."""
        super().__init__(config, spec, numbers, watch, arrays_for(config, spec, gpu))
        self._gate = self.arrays.gate(spec)
        self._batch: EnvBatch | None = None
        self._episodes = np.zeros(self.count, np.int64)  # finished since the seeding
        self._resetting: Array | None = None  # the envs that will spend the next step on their reset
        self._lives = spec.family == "atari"
        self._warned_of_final_obs = False

    def build(self) -> Iterator[None]:
        with contextlib.suppress(*ENV_FAULTS):
            self._get_batch()
        yield

    def start(self, rows: Sequence[int], seeds: Sequence[int], step: int) -> Iterator[None]:
        try:
            self._seed(rows, seeds, step)
        except RollcastError:
            raise
        except ENV_FAULTS:
            self._rebuild(step)
        yield

    def step(self, actions: Array, step: int, rows: Sequence[int] | None = None) -> Outcome:
        self._shift_stacks()
        try:
            return self._step(actions, step)
        except RollcastError:
            raise
        except ENV_FAULTS:  # one simulator holds them all, so every episode is cut
            infos = {row: tracker.finish() for row, tracker in enumerate(self._trackers)}
            self._rebuild(step + 1)
            return Outcome(np.zeros(self.count), np.full(self.count, End.FAULT, np.uint8), None, infos)

    def due_for_seeding(self, step: int) -> bool:
        traits = self._get_batch().traits
        if not traits.can_be_probed:  # it is never replayed, so a change need not wait for a seed
            self._set_attributes(step, partial(set_attribute, self._get_batch().env))
            return False
        if traits.can_be_seeded_alone:
            if self.changes:
                text = "attributes cannot be set on Atari's vector env. Unset env.vector."
                raise NoSuchAttribute(text, list(self.changes[-1].values))
            return False
        if self._is_outdated(0, step) and self._episodes.min():  # one simulator holds them all
            return True
        age = step - int(self.seeded_at[0])
        large = age * self.count * (4 * self._spec.action_width + 9) > HUGE_LOG_BYTES
        if age > 0 and age + self._config.rollout.horizon > MAX_REPLAY_STEPS:
            return True
        least_episodes = LEAST_EPISODES_OF_HUGE_LOG if large else LEAST_EPISODES
        return bool(self._episodes.min() >= least_episodes) and (large or age >= LEAST_STEPS)

    def close(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            find_wrapper(batch.env, FromTorch).keeps_observations = False  # an exclusive env lives on
            with contextlib.suppress(Exception):
                batch.close()

    def _get_batch(self) -> EnvBatch:
        if self._batch is None:
            self._batch = build_batch(self._config.env, self._config.atari, self.count, self._streams_for(0))
            find_wrapper(self._batch.env, FromTorch).keeps_observations = self.arrays.on_gpu
        return self._batch

    def _step(self, actions: Array, step: int) -> Outcome:
        batch = self._get_batch()
        masks = None if self.masks is None else self.arrays.put(self.masks)
        observations, rewards, terminated, truncated, info = batch.step(self._gate.batch(actions, masks))
        outcome, over = Outcome(rewards, logged=info.get(LOGGED)), terminated | truncated
        any_over = np.count_nonzero(over)
        if any_over and batch.resets_at_once:
            self._keep_finals(over, truncated & ~terminated, info)
        self._set_frames(observations, terminal=None if batch.resets_at_once else terminated)
        if self._resetting is not None:
            outcome.active = ~self._resetting
            outcome.rewards = rewards = np.where(outcome.active, rewards, 0.0)
            if any_over:
                over &= outcome.active
                any_over = np.count_nonzero(over)
            self._fill_stacks(self._resetting)
            self._resetting = None
        if not finite(rewards):
            raise BadValue("a reward is not a finite float32")
        if self._config.env.info_keys or SUCCESS in info.get("final_info", info):
            self._track(info, over, outcome)
        if self.step_infos:
            self.step_infos.read_batch(info)
            for row in np.flatnonzero(over).tolist() if "final_info" in info else ():
                self.step_infos.read(row, info_of(info["final_info"], row))
        if EXECUTED in info or EXECUTED in info.get("final_info", ()):
            for row in range(self.count):
                own = info.get("final_info", info) if over[row] else info
                self._note_executed(row, info_of(own, row).get(EXECUTED), outcome)
        self._read_masks(observations, info, last=None if batch.resets_at_once else over)
        if self._lives and info[LIFE_LOST].any():
            outcome.ends = info[LIFE_LOST] * np.uint8(End.LIFE_LOST)
        if any_over:
            ends = _ENDS.take(over.view(np.uint8) + (over & terminated).view(np.uint8))
            outcome.ends = ends if outcome.ends is None else np.maximum(ends, outcome.ends)
            for row in np.flatnonzero(over & ~terminated).tolist() if self.masks is not None else ():
                self._keep_final_mask(row, partial(self._last_mask, observations, info, row))
            self._end(over, step)
        return outcome

    def _last_mask(self, observations: Any, info: dict[Any, Any], row: int) -> Any:
        return self._get_batch().last_of(observations, info, row)[1].get(MASK)

    def _keep_finals(self, over: Array, truncated: Array, info: dict[Any, Any]) -> None:
        """Store final observations under same-step autoreset. Without `final_obs`, use the previous ones."""
        given = info.get("final_obs")
        for part, final, frame in zip(self._spec.observation, self.finals, self.frames, strict=True):
            if given is None:
                final[...] = frame
                continue
            # Gymnasium has an object for each env, and in a batch the other rows need not be in the space.
            if is_per_env(given) or part.discrete or part.padded:
                for row in np.flatnonzero(over).tolist():
                    last = to_arrays(self._get_batch().observation_of(given, row))
                    final[row] = self.arrays.put(pack_part(part, last))
            else:
                final[...] = self.arrays.pack(part, given, self.count)
            if not self.arrays.finite(final[over]):
                self._replace_non_finite(final, frame, over & ~truncated)
            if not self.arrays.finite(final[over]):
                raise BadValue("the last observation before a time limit holds a NaN or an infinity")
        if given is None and truncated.any() and not self._warned_of_final_obs:
            self._warned_of_final_obs = True
            self.warnings.append(
                "the env gives no final_obs, so a time limit is bootstrapped from the observation before it"
            )

    def _end(self, over: Array, step: int) -> None:
        """Store the final observations of the episodes that are `over`, and start new episodes."""
        batch = self._get_batch()
        self._episodes += over
        self._faults[0] *= not over[0]  # row 0 counts the whole simulator's faults
        if batch.resets_at_once:
            return self._fill_stacks(over)
        for final, frame in zip(self.finals, self.frames, strict=True):
            final[...] = frame
        if batch.mode is AutoresetMode.NEXT_STEP:
            self._resetting = over
            return
        seeds = {}
        if batch.traits.can_be_seeded_alone:
            due = np.flatnonzero(over & (step + 1 - self.seeded_at >= self._reseed_steps)).tolist()
            seeds = {row: self._seed_for(row, step + 1) for row in due}
        self._reset(over, seeds, step + 1)

    def _seed(self, rows: Sequence[int], seeds: Sequence[int], step: int) -> None:
        chosen = np.zeros(self.count, bool)
        chosen[rows] = True
        self._episodes[chosen] = 0
        self._resetting = None
        for row in rows:
            self._trackers[row].finish()
        self._reset(chosen, dict(zip(rows, seeds, strict=True)), step)

    def _reset(self, chosen: Array, seeds: dict[int, int], step: int) -> None:
        for row, seed in seeds.items():
            self.seeds[row], self.seeded_at[row] = seed, step
        if seeds:
            self._set_attributes(step, partial(set_attribute, self._get_batch().env))
        observations, info = self._get_batch().reset(chosen, seeds)
        self._set_frames(observations, chosen)
        self._fill_stacks(chosen)
        self._read_masks(observations, info, rows=chosen)

    def _set_frames(
        self, observations: Any, rows: Array | None = None, terminal: Array | None = None
    ) -> None:
        """Copy observations into `frames`. `terminal` marks those that end a terminated episode."""
        for part, frame in zip(self._spec.observation, self.frames, strict=True):
            packed = self.arrays.pack(part, observations, self.count)
            if part.wire_dtype.kind == "f" and not self.arrays.finite(packed):
                packed = self.arrays.joined([packed])  # a copy, since the simulator may reuse its array
                if terminal is not None:
                    self._replace_non_finite(packed, frame, terminal)
                if not self.arrays.finite(packed if rows is None else packed[rows]):
                    raise BadValue("an observation holds a NaN or an infinity")
            if rows is None:
                frame[...] = packed
            else:
                frame[rows] = packed[rows]

    def _replace_non_finite(self, last: Any, before: Any, terminal: Array) -> None:
        """Use the previous observation where a terminal one is not finite, as when a simulator diverges."""
        for row in np.flatnonzero(terminal).tolist():
            if not self.arrays.finite(last[row]):
                last[row] = before[row]

    def _read_masks(
        self, observations: Any, info: Any, last: Array | None = None, rows: Array | None = None
    ) -> None:
        """Fill `masks`, except for episodes' `last` observations, whose masks may be all false."""
        if self.masks is None:
            if self._spec.choices and MASK in info:
                raise LateMask
            return
        rows = np.ones(self.count, bool) if rows is None else rows
        self.masks[rows] = True
        wanted = rows if last is None else rows & ~last
        self._get_batch().read_masks(self.masks, self._spec, observations, info, wanted)

    def _track(self, info: dict[Any, Any], over: Array, outcome: Outcome) -> None:
        last_info = info.get("final_info", info)
        active = np.ones(self.count, bool) if outcome.active is None else outcome.active
        for row in np.flatnonzero(active if self._config.env.info_keys else over).tolist():
            self._trackers[row].add(own := info_of(last_info if over[row] else info, row))
            if over[row]:
                outcome.infos[row] = self._episode_info(row, own)

    def _rebuild(self, step: int) -> None:
        """Replace the simulator. Call this while handling its exception."""
        rows, faults = range(self.count), self._count_fault(0, step)
        while True:
            self.close()
            try:
                return self._seed(rows, [self._seed_for(row, step, faults) for row in rows], step)
            except RollcastError:
                raise
            except ENV_FAULTS:
                faults = self._count_fault(0, step)
