"""A group of envs that step together: it replays them to a restart point, then collects fragments."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollcast_env_server.envs.base import Envs, Outcome, Watch
from rollcast_env_server.envs.offloading import Offload
from rollcast_env_server.envs.single import SingleEnvs
from rollcast_env_server.envs.vector import VectorEnvs
from rollcast_env_server.factory.generators import StrayDraws, notes_on_draws
from rollcast_env_server.factory.traits import configured_traits
from rollcast_proto.config import Config
from rollcast_proto.exchange import Exchange, OutputTables
from rollcast_proto.messages import COMPARED_STEPS, End, Fragment, Grant, Request
from rollcast_proto.schema import STATE, Schema
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.source_files import source_files

_HAS_FINAL = np.isin(np.arange(len(End)), [End.TERMINATED, End.TRUNCATED])


def make_envs(
    config: Config,
    spec: EnvSpec,
    numbers: range,
    watch: Watch,
    gpu: Any = None,
    offload: Offload | None = None,
) -> Envs:
    if config.env.vector:
        return VectorEnvs(config, spec, numbers, watch, gpu)
    return SingleEnvs(config, spec, numbers, watch, offload)


class Group:
    """A whole group, or some of its rows. A row's steps depend on neither the other rows nor timing."""

    def __init__(
        self,
        schema: Schema,
        grant: Grant,
        watch: Watch,
        gpu: Any = None,
        rows: slice = slice(0, None),
        offload: Offload | None = None,
    ) -> None:
        """The `grant` is for those `rows`. `gpu` is the device, if the simulator and the policy share one."""
        self._config = config = schema.config
        self._schema = schema
        self._grant = grant
        self.number = grant.group
        self.lease = grant.lease
        self.horizon = grant.horizon
        self.envs = make_envs(config, schema.spec, config.group_envs(grant.group)[rows], watch, gpu, offload)
        self.envs.changes = grant.changes
        envs, count = self.envs, self.envs.count
        self._length = length = config.rollout.horizon
        self._depth = config.env.frame_stack
        self._whole_episodes = config.rollout.whole_episodes
        self._overlaps = watch.overlaps
        self.built = False
        self._started_afresh = False
        self._state = np.zeros((count, schema.state_size), np.float32) if schema.state_size else None
        self._stored = OutputTables(schema.outputs, with_state=False)
        first = Request.model_construct(  # which also takes tensors
            incarnation=grant.incarnation,
            group=self.number,
            row=rows.start,
            lease=self.lease,
            step=self.horizon * length,
            version=config.acting_version(self.horizon),
            observations=[stack.reshape(count, -1, *stack.shape[3:]) for stack in envs.stacks],
            masks=envs.masks,
            state=self._state,
        )
        tables = OutputTables(schema.outputs)
        self.exchange = Exchange(first, tables.zeros(count))
        """Always holds the policy's next input. Call `act` once a replica has written its outputs."""
        self._answer = tables.read(self.exchange.outputs)

    @property
    def step(self) -> int:
        return self.exchange.step

    @property
    def at_boundary(self) -> bool:
        return self.step % self._length == 0

    @property
    def done(self) -> bool:
        return self.horizon >= self._config.horizons

    def prepare(self) -> Iterator[None]:
        """Make the envs and bring them to the horizon's start, yielding after each small piece of work."""
        yield from self.envs.build()
        self.built = True
        yield  # so that what follows is timed as steps are
        grant, note = self._grant, self._grant.note
        if grant.point is not None and not self._whole_episodes:
            difference = yield from self.envs.replay(grant.point, self.step)
            if difference is None:
                if self._state is not None:
                    self._state[...] = grant.point.state
                self.envs.notes += [note] if note else []
                yield from self.between_horizons()
                return
            note = (
                f"a group could not be replayed, so it started fresh episodes: {difference}. "
                "State inside the env that outlives a seed, such as a curriculum, was lost"
            )
        yield from self._start_afresh(grant.attempt)
        if note is not None:
            self.envs.notes.append(note)

    def between_horizons(self) -> Iterator[None]:
        """Reseed the envs if that is due. Run this between sending a fragment and the next request."""
        if not self.done and (self._whole_episodes or self.envs.due_for_seeding(self.step)):
            yield from self._start_afresh(0)

    def act(self) -> Fragment | None:
        """Take one step. A fragment's arrays are never written again, so they can be sent without a copy."""
        envs, exchange, began = self.envs, self.exchange, time.perf_counter()
        step = exchange.step
        if not (t := step % self._length):
            self._begin()
            if exchange.change is not None:
                envs.note_change(exchange.change)
        columns, actions = self._columns, self._answer["actions"]
        if exchange.actions_on_gpu is not None:
            columns["actions"][t] = actions = exchange.actions_on_gpu
        if exchange.errors is not None:
            self._note_errors(t, exchange.errors)
        envs.action_log.add(step, actions)
        for column, row in self._before_step:
            column[t] = row
        outcome = envs.step_playing(actions, step) if self._whole_episodes else envs.step(actions, step)
        columns["rewards"][t] = outcome.rewards
        for column, row in self._after_step:
            column[t] = row
        if self._state is not None:
            self._state[...] = self._answer[STATE]
        if outcome.ends is not None:
            self._note_ends(t, outcome, outcome.ends)
        if outcome.executed:
            self._executed |= {(t, row): action for row, action in outcome.executed.items()}
        for name, value in outcome.logged.items() if outcome.logged else ():
            self._logged.setdefault(name, []).append(value)
        if outcome.active is not None:
            columns["active"][t] = outcome.active
            if self._state is not None:
                self._state[~outcome.active] = 0
        exchange.step = step + 1
        self._seconds += time.perf_counter() - began
        if self._whole_episodes and (t + 1 == self._length or not envs.playing.any()):
            self._skip_rest(t)
            return self._finish()
        return self._finish() if t + 1 == self._length else None

    def close(self) -> None:
        self.envs.close()
        self.envs.action_log.close()

    def _start_afresh(self, attempt: int) -> Iterator[None]:
        """Start new episodes. Those that this cuts are already bootstrapped, and stay out of the scores."""
        yield from self.envs.start_afresh(self.step, attempt)
        if self._state is not None:
            self._state.fill(0)
        self._started_afresh = True

    def _begin(self) -> None:
        """Make a fragment's arrays, and pair each with the reused array that fills its rows."""
        envs, spec, steps = self.envs, self._schema.spec, (self._length, self.envs.count)
        self._frames = [
            envs.arrays.zeros((self._depth + self._length, envs.count, *part.wire_shape), part.wire_dtype)
            for part in spec.observation
        ]
        for frames, stack in zip(self._frames, envs.stacks, strict=True):
            frames[: self._depth] = stack.swapaxes(0, 1)
        self._tables = self._stored.zeros(*steps)
        self._columns = self._stored.read(self._tables)
        for name, column in self._schema.columns.items():
            if name == "actions" and envs.arrays.on_gpu:
                self._columns[name] = envs.arrays.zeros((*steps, *column.shape), column.dtype)
            elif name not in self._columns:
                self._columns[name] = np.zeros((*steps, *column.shape), column.dtype)
        outputs = zip(self._tables, self.exchange.outputs, strict=True)
        self._before_step = [(table, output[:, : table.shape[2]]) for table, output in outputs]
        if envs.masks is not None:
            self._before_step.append((self._columns["masks"], envs.masks))
        self._after_step = [(self._columns[name], column) for name, column in envs.columns.items()]
        for frames, frame in zip(self._frames, envs.frames, strict=True):
            self._after_step.append((frames[self._depth :], frame))
        self._columns["active"].fill(True)
        self._draws = None if self._overlaps else StrayDraws()  # else the stepper checks, for all envs
        self._first_state = None if self._state is None else self._state.copy()
        self._finals = [[final[:0]] for final in self.envs.finals]
        self._final_states = [] if self._state is None else [self._state[:0]]
        self._infos: dict[tuple[int, int], dict[str, Any]] = {}  # by step and row
        self._executed: dict[tuple[int, int], Array] = {}
        self._logged: dict[str, list[float]] = {}
        self._seconds = 0.0
        self._errors: Array | None = None

    def _note_errors(self, t: int, errors: Array) -> None:
        if self._errors is None:
            self._errors = np.zeros((COMPARED_STEPS, *errors.shape))
        self._errors[t % COMPARED_STEPS, self.envs.playing] += errors[self.envs.playing]

    def _skip_rest(self, t: int) -> None:
        """Pad the fragment after step `t`. An env's padding must not depend on when the others ended."""
        active = self._columns["active"]
        active[t + 1 :] = False
        for frames, frame in zip(self._frames, self.envs.frames, strict=True):
            frames[self._depth + t + 1 :] = frame
        for name, column in self._columns.items():
            column[~active] = name in ("masks", "next_masks")
        self.exchange.step += self._length - 1 - t

    def _note_ends(self, t: int, outcome: Outcome, ends: Array) -> None:
        self._columns["ends"][t] = ends
        has_final = _HAS_FINAL.take(ends).nonzero()[0]
        for kept, final in zip(self._finals, self.envs.finals, strict=True):
            kept.append(final[has_final])
        if self.envs.final_masks is not None:
            truncated = ends == End.TRUNCATED
            self._columns["next_masks"][t, truncated] = self.envs.final_masks[truncated]
        for row, info in outcome.infos.items():
            if info:
                self._infos[t, row] = info
        if self._state is not None:
            self._final_states.append(self._state[has_final])
            self._state[ends != End.NONE] = 0

    def _finish(self) -> Fragment:
        envs, state = self.envs, self._state
        seen, sharing = envs.child_report, 1 if self._config.env.vector else envs.count
        if configured_traits(self._config.env).can_be_probed:
            envs.notes += notes_on_draws(self._draws.since_last() if self._draws else seen.generators)
        envs.warnings += envs.step_infos.complaints() if envs.step_infos else []
        over = np.argwhere(self._columns["ends"] >= End.TERMINATED)
        to_host = envs.arrays.to_host
        actions = to_host(self._columns["actions"])
        executed = actions.copy() if self._executed else actions
        for place, action in self._executed.items():
            executed[place] = action
        fragment = Fragment(
            incarnation=self._grant.incarnation,
            group=self.number,
            lease=self.lease,
            horizon=self.horizon,
            frames=[to_host(frames) for frames in self._frames],
            finals=[to_host(envs.arrays.joined(kept)) for kept in self._finals],
            columns=self._columns | {"actions": actions},
            executed_actions=executed if self._executed else None,
            first_state=self._first_state,
            last_state=None if state is None else state.copy(),
            final_states=None if state is None else np.concatenate(self._final_states),
            seeds=envs.seeds.copy(),
            ages=self.step - envs.seeded_at,
            infos=[self._infos.get((t, row), {}) for t, row in over.tolist()] if self._infos else [],
            logged={name[:255]: sum(values) / len(values) for name, values in self._logged.items()},
            fresh=list(range(envs.count)) if self._started_afresh else [],
            acting_errors=self._errors,
            notes=envs.notes,
            warnings=envs.warnings,
            files=(source_files.hashes() if source_files.read_new() else {}) | seen.files,
            step_seconds=self._seconds,
            env_seconds=np.full(envs.count, self._seconds / sharing) if self._overlaps else None,
        )
        # Drop our references, so that the large arrays are freed once they have been sent.
        del self._frames, self._finals, self._columns, self._tables, self._before_step, self._after_step
        envs.action_log.page_out()
        self.horizon += 1
        self.exchange.version = self._config.acting_version(self.horizon)
        self._started_afresh = False
        envs.notes = []
        envs.warnings = []
        seen.files, seen.generators = {}, set()
        return fragment
