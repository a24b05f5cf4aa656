"""A trained policy in the caller's own process, with no service running."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.outputs import writing
from rollcast.run_settings import gather_settings, resolve_for_env
from rollcast_env_server.envs.arrays import finite
from rollcast_env_server.factory.batches import row_of
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.describe import describe
from rollcast_policy.acting import Acting, Choice
from rollcast_policy.build import build_policy
from rollcast_policy.cuda import on_device, to_tensor
from rollcast_policy.fitting import spec_for_env
from rollcast_policy.multi_agent import MultiAgentPolicy
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_policy.policy import Policy
from rollcast_policy.saved import SavedPolicy
from rollcast_proto.bounds import with_bounds
from rollcast_proto.config import Config
from rollcast_proto.errors import TooManyItems, UsageError
from rollcast_proto.games import MASK, STATE, flat_state
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import BadValue, pack_mask, pack_part
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.files import replace_file

_CPU = torch.device("cpu")


class Agent:
    """A policy for inference in your own process, from `rollcast.load` or `Agent.new`.

    It takes observations as the env from `rollcast.make_env` returns them. Its observation normaliser is
    frozen. A built-in network is compiled at the first call of `act`.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        self.config = saved.config
        """The settings that the policy was trained with."""
        self.spec = saved.spec
        """The env's observation and action spaces."""
        self.steps = saved.steps
        """The number of env steps that the policy was trained for."""
        self._acting = Acting(saved.policy.eval())
        self._frames = frames = saved.config.env.frame_stack
        self._parts = [
            (p, p.stacked_shape(frames), saved.config.policy.hides(p)) for p in saved.spec.observation
        ]
        self.saved = saved
        self._gate = ActionGate(saved.spec)
        self.policies: dict[str, Agent] = {}
        """In a multi-agent game, an `Agent` for each policy, by the policy's name."""
        self._by_name: dict[str, Agent] = {}
        if isinstance(saved.policy, MultiAgentPolicy):
            for role, member in zip(saved.policy.roles, saved.policy.members, strict=True):
                self.policies[role.name] = own = Agent(replace(saved, spec=role.spec, policy=member))
                self._by_name |= {seat.name: own for seat in role.seats}
        self.seed(None)

    @property
    def module(self) -> Policy:
        """The policy's torch module, which you may train, hook into or replace.

        Once you have accessed it, the agent acts with plain torch, which is slower but follows your changes.
        """
        for own in (self, *self.policies.values()):
            own._acting.compiles = False
        return self._acting.policy

    @module.setter
    def module(self, policy: Policy) -> None:
        self._acting = Acting(policy)
        self._acting.compiles = False

    @classmethod
    def new(cls, env: Any, config: Mapping[str, Any] | str | Path | None = None) -> "Agent":
        """Make an untrained agent, with the weights that `train` would start from.

        Args:
            env: The env, as for `train`.
            config: Settings, as a nested dictionary or a config file.
        """
        settings = gather_settings(env, config)
        resolved, spec = resolve_for_env(settings, cuda=False)
        policy = build_policy(resolved, spec, initialise=True)
        return cls(SavedPolicy(resolved, spec, 0, str(Path.cwd()), policy))

    def save(self, file: str | Path) -> None:
        """Write the policy to `file` as safetensors, for `load`, `eval`, `export` and `--init-from`."""
        saved = replace(
            self.saved, config=self.config, spec=self.spec, steps=self.steps, policy=self._acting.policy
        )
        data = saved.to_bytes()
        with writing(Path(file), ".safetensors"):
            replace_file(Path(file), data)

    def resized(self, max_items: int) -> "Agent":
        """Return the same agent for sets and graphs of up to `max_items` items, nodes and edges.

        If its action chooses an item, the action space grows to match.
        """
        if self.policies:
            raise UsageError("resize the agent of one policy, which agent.of(name) gives.")
        bounds = {part.name: max_items for part in self.spec.observation if part.kind == "items"}
        points = self.config.policy.points_at is not None
        action = [part.changed(sizes=(max_items,)) if points else part for part in self.spec.action]
        return self.for_spec(with_bounds(self.spec, bounds).changed(action=action))

    def for_spec(self, spec: EnvSpec) -> "Agent":
        """Return the same agent for `spec`, which may differ only in ways that no weight depends on."""
        if spec == self.spec:
            return self
        policy = build_policy(self.config, spec)
        policy.config = self._acting.policy.config
        policy.load_state_dict(self._acting.policy.state_dict())
        return Agent(replace(self.saved, spec=spec, policy=policy))

    def for_env(self, env: Env, config: Config) -> "Agent":
        """Return the same agent for an `env` that was built from `config`. Its spaces must be compatible."""
        return self.for_spec(spec_in(env, config, self.saved))

    def seed(self, seed: int | None) -> None:
        """Seed the sampling of `act(sample=True)`. A `seed` of None takes fresh entropy."""
        self._random = np.random.default_rng(seed)
        for own in self.policies.values():
            own._random = self._random

    def of(self, agent: Any) -> "Agent":
        """In a multi-agent game, return the `Agent` of one player.

        Args:
            agent: The name of a player or of a policy. It may be None if there is only one policy.
        """
        if agent is None and len(self.policies) < 2:
            return next(iter(self.policies.values()), self)
        if (found := (self.policies | self._by_name).get(str(agent))) is None:
            known = (
                f"Pass agent= one of {', '.join(self._by_name)}"
                if self.policies
                else "It is not a multi-agent policy, so leave out agent="
            )
            raise UsageError(f"this policy cannot act for the agent {agent!r}. {known}.")
        return found

    def act(
        self,
        obs: Any,
        state: Array | None = None,
        mask: Any = None,
        *,
        sample: bool = False,
        agent: Any = None,
    ) -> tuple[Any, Array | None]:
        """Choose an action for one observation.

        Args:
            obs: The observation. A NaN or an infinity in it raises `UsageError`.
            state: The hidden state from the previous call, or None at the start of an episode.
            mask: The env's action mask. Without one, every action is allowed.
            sample: Sample from the policy's distribution, instead of acting deterministically.
            agent: In a multi-agent game, the player who acts. Its `obs` may then hold the mask.

        Returns:
            The action for `env.step`, and the next hidden state, which is None for a feedforward policy.
        """
        if (own := self.of(agent)) is not self:
            return own.act(obs, state, _mask_in(obs) if mask is None else mask, sample=sample)
        action, choice = self.choose(obs, state, mask, sample)
        return action, None if choice.state is None else choice.state[0]

    def choose(self, obs: Any, state: Array | None, mask: Any, sample: bool) -> tuple[Any, Choice]:
        """Like `act` for a single policy, but return its whole output in place of the hidden state."""
        masks = self._masks(None if mask is None else [mask], 1)
        choice = self._decide([obs], state, masks, sample)
        return self._gate(choice.actions, masks)[0], choice

    def act_batch(
        self,
        obs: Any,
        state: Array | None = None,
        mask: Any = None,
        *,
        sample: bool = False,
        agent: Any = None,
    ) -> tuple[Any, Array | None]:
        """Choose actions for a batch of B observations. `sample` and `agent` are as for `act`.

        Args:
            obs: A list of observations, or arrays [B, ...] as a vector env returns them.
            state: The hidden states, as [B, size] or a list of rows. A new episode's row is zeros or None.
            mask: An action mask for each observation.

        Returns:
            The actions as a vector env takes them, and the next hidden states.
        """
        if (own := self.of(agent)) is not self:
            mask = [_mask_in(row) for row in self._rows(obs)] if mask is None else mask
            return own.act_batch(obs, state, mask, sample=sample)
        masks = self._masks(mask, len(rows := self._rows(obs)))
        choice = self._decide(rows, state, masks, sample)
        return self._gate.batch(choice.actions, masks), choice.state

    def value(
        self,
        obs: Any,
        state: Array | None = None,
        mask: Any = None,
        *,
        agent: Any = None,
        env_state: Any = None,
    ) -> float:
        """Return the critic's value of one observation. `obs`, `state` and `agent` are as for `act`.

        For SAC this is the lower Q-value of the deterministic action, and for DQN the highest Q-value. It is
        in the units of the training rewards, so it is scaled or clipped if they were. `policy.robust_scaling`
        leaves it in the rewards' own units.

        Args:
            mask: The env's action mask, which SAC and DQN need if the env has one.
            env_state: The game's global state, which a centralised critic needs.
        """
        own = self.of(agent)
        observations = own._observations([obs], acting=False)
        if (part := own.spec.observation[-1]).central:
            try:
                packed = pack_part(part, {STATE: flat_state(env_state)})
                observations[-1] = packed.astype(part.wire_dtype)[None]
            except ValueError:
                raise UsageError(
                    f"this critic is central, so pass env_state= of the shape {part.shape}: env.state(), "
                    "or else every agent's observation, flattened and joined."
                ) from None
        mask = _mask_in(obs) if mask is None and own is not self else mask
        masks, hidden = own._masks(None if mask is None else [mask], 1), own._state(state, 1)
        policy, (parts, allowed, before) = own._acting.policy, on_device([observations, masks, hidden], _CPU)
        with torch.no_grad():
            return (
                policy.value(parts, before) if masks is None else policy.masked_value(parts, allowed, before)
            ).item()

    def tensors(self, obs: Any) -> list[Tensor]:
        """Convert a batch `obs`, as for `act_batch`, to the tensors that the methods of `module` take."""
        return list(map(to_tensor, self._observations(self._rows(obs), acting=True)))

    def observe(self, obs: Any) -> None:
        """Set the normaliser's statistics to those of the batch `obs`, and `steps` to the batch's size."""
        frames = self.config.env.frame_stack
        parts = self._observations(self._rows(obs), acting=False)
        for normaliser, part in zip(self.module.inputs.parts, parts, strict=True):
            if isinstance(normaliser, Normaliser):
                newest = np.split(part, frames, 1)[-1]
                moments = normaliser.new_moments(frames)
                moments.add(normaliser.counted(newest, None)[0])
                normaliser.refresh(moments, frames)
        self.steps = len(parts[0])

    def _decide(self, rows: Sequence[Any], state: Array | None, masks: Array | None, sample: bool) -> Choice:
        observations, hidden = self._observations(rows, acting=True), self._state(state, len(rows))
        return self._acting.decide(observations, masks, hidden, self._random if sample else None)

    def _rows(self, obs: Any) -> Sequence[Any]:
        if self.spec.item_bounds and not isinstance(obs, list):
            raise UsageError("observations of varying size have no arrays, so pass a list of them.")
        return _rows_of(obs)

    def _observations(self, rows: Sequence[Any], acting: bool) -> list[Array]:
        """Pack the observations as arrays. When `acting`, the critic-only parts stay zero."""
        arrays = []
        try:
            for part, shape, hidden in self._parts:
                arrays.append(array := np.zeros((len(rows), *shape), part.wire_dtype))
                for place, row in enumerate(() if part.central or (acting and hidden) else rows):
                    array[place] = pack_part(part, row, self._frames)
        except TooManyItems as error:
            raise TooManyItems(
                f"{error} To act on it, call agent.resized(max_items) first.", error.names
            ) from None
        except ValueError as error:
            raise UsageError(
                f"{error}. Pass one observation, as the env from rollcast.make_env gives it, "
                "or many to act_batch."
            ) from None
        for (part, _, _), array in zip(self._parts, arrays, strict=True):
            _require_finite(array, f"the observation {part.name!r}" if part.path else "the observation")
        return arrays

    def _masks(self, masks: Any, rows: int) -> Array | None:
        if masks is None or not self.spec.choices:
            return None
        allowed = np.ones((rows, sum(self.spec.choices)), bool)
        try:
            for row, mask in zip(allowed, _rows_of(masks, rows, "masks"), strict=True):
                row[:] = True if mask is None else pack_mask(self.spec, mask)
        except BadValue as error:
            raise UsageError(f"{error}.") from None
        return allowed

    def _state(self, state: Any, rows: int) -> Array | None:
        if not (size := self._acting.policy.state_size):
            if state is None or all(value is None for value in np.ravel(state)):
                return None
            raise UsageError(
                "this policy is not recurrent, so its state must be None. Pass an action mask as mask=."
            )
        array = np.zeros((rows, size), np.float32)
        try:
            if isinstance(state, list | tuple) and any(row is None for row in state):
                state = [np.zeros(size) if row is None else row for row in state]
            array[:] = 0 if state is None else np.reshape(state, array.shape)
        except (TypeError, ValueError):
            raise UsageError(
                f"the state must have {size} numbers for each observation. Pass what the last call gave, "
                "or None at an episode's start."
            ) from None
        _require_finite(array, "the state")
        return array


def _require_finite(array: Array, what: str) -> None:
    if array.dtype.kind == "f" and not finite(array):
        row = next(row for row, values in enumerate(array) if not finite(values))
        where = f", in row {row}" if len(array) > 1 else ""
        raise UsageError(
            f"{what} holds a NaN or an infinity{where}, so the policy cannot act on it. "
            "Fix the reading, or take a safe action of your own."
        )


def _rows_of(values: Any, count: int | None = None, what: str = "observations") -> Sequence[Any]:
    if hasattr(values, "columns"):
        raise UsageError(
            f"the {what} are a table, whose columns could be in any order. Pass an array, as in "
            "table[names].to_numpy(), or for a Dict space a dict of arrays."
        )
    if not isinstance(values, list):
        first: Any = values
        while isinstance(first, Mapping | tuple) and len(first):
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        if not np.ndim(first):
            raise UsageError(f"pass a list of {what}, or arrays with one row for each.")
        values = [row_of(values, row) for row in range(len(first))]
    if not values or count not in (None, len(values)):
        raise UsageError(f"there are {len(values)} {what}. Pass {count or 'one or more'}.")
    return values  # type: ignore[no-any-return]


def _mask_in(obs: Any) -> Any:
    return obs.get(MASK) if isinstance(obs, Mapping) else None


def spec_in(env: Env, config: Config, saved: SavedPolicy) -> EnvSpec:
    """Check the live env's spaces, since its code or its settings may have changed since training."""
    if config.env.frame_stack > 1:
        env = env.env  # type: ignore[attr-defined]
    lacks_masks = not saved.config.env.id and saved.spec.choices
    live = describe(env, env.reset(seed=0)[1] if lacks_masks else {}, config.env)
    return spec_for_env(saved.config, saved.spec, live, config.env.id)
