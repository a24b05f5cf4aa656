"""The base class of every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_config.built_in import Configurable
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch, Sliceable
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.cuda import narrowed, on_device
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config, Settings
from rollcast_proto.spaces import Array, EnvSpec

Presets = dict[str, Settings]
Loss = Callable[[Batch], Tensor]
Forward = Callable[[Batch], None]
Method = TypeVar("Method", bound=Callable[..., Any])


class Backend(Protocol):
    """The implementation behind an algorithm's `log`, `gradient_step` and related methods."""

    def for_each_slice(self, function: Forward, batch: Sliceable) -> None: ...

    def undoing(self) -> Callable[[], bool]: ...

    def log(self, name: str, value: Any) -> None: ...

    def latest(self, name: str) -> float: ...

    def hand_back(self, name: str, value: Tensor) -> None: ...

    def handed_back(self, name: str) -> Tensor | None: ...

    def gradient_step(
        self,
        optimiser: Optimiser,
        loss: Loss,
        batch: Sliceable,
        lr: float,
        max_norm: float | None,
        forward: Forward | None,
    ) -> None: ...


def compiled(method: Method) -> Method:
    """Mark a loss method to be recorded once, and then replayed without Python on several threads.

    An override in a subclass runs in plain torch, unless it is marked too. Inside a marked loss, a scheduled
    hyperparameter is a tensor. Replacing a tensor, a module or a number that the loss reads causes a new
    recording, which takes tens of milliseconds, so change tensors in place.

    The loss falls back to torch, and the log says why, if it:

    - draws random numbers, changes any state, or is not a mean over rows;
    - reads something that is replaced at every step;
    - reads an array of over 1 MiB, a container of over 4,096 items, or an object written in C, such as an
      iterator or a DataFrame. Rollcast cannot watch those for changes, so use a tensor.
    """
    vars(method)["compiled"] = True
    return method


class Algorithm(Configurable, ABC):
    """The base class of every algorithm. Subclass it, and define `make_policy` and `update`.

    Create networks and optimisers in `setup`, not in `__init__`. Whatever you keep on `self` is checkpointed.

    Declare hyperparameters in a nested class `Settings` that subclasses `AlgorithmSettings`. They become a
    config table, which is named after your class in lower case, unless you set `table = "name"`.
    """

    presets: ClassVar[Mapping[str, Settings]] = {}
    """Default settings by preset label, such as `{"any": {"rollout": {"horizon": 8}}}`. A specific label,
    such as `pictures`, overrides a general one, whichever class gives it."""
    columns: ClassVar[tuple[str, ...]] = ()
    """The logged names that have a column in progress.csv from the start. The run stops if one of their
    values is not finite."""
    headline: ClassVar[tuple[str, ...]] = ()
    """The few logged names that the terminal shows. By default, these are the first three `columns`."""
    network_keys: ClassVar[tuple[str, ...]] = ()
    """The dotted keys of your settings that change the policy's architecture. `--init-from` inherits them."""
    trains_games: ClassVar[bool] = False
    """Whether the algorithm supports multi-agent envs. Each policy then has its own instance, whose horizons
    have a column for each of that policy's agents in each env. A column holds the agent's own steps, and then
    padding that is not `valid`."""
    transient: ClassVar[tuple[str, ...]] = ()
    """The names of attributes that are not checkpointed, such as an open file. `setup` must create them, and
    training must not depend on their state."""
    needs_rewards: ClassVar[bool] = True
    """Whether a dataset must include rewards and episode ends."""
    dataset: ReplayBuffer | None = None
    """The transitions from `--data`, or None. They are available in `setup`, and are not checkpointed."""
    held_out: ReplayBuffer | None = None
    """The validation split that the setting `held_out` keeps out of `dataset`, or None."""

    def __init__(self, config: Config, policy: Policy, device: torch.device, backend: Backend) -> None:
        self.config = config
        """The run's settings. During `update`, each scheduled hyperparameter has its current value."""
        self.spec = policy.spec
        """The env's observation and action spaces."""
        self.policy = policy
        """The policy from `make_policy`. Its weights are published after each update."""
        self.device = device
        """The torch device that the learner trains on."""
        self.random: np.random.Generator
        """A NumPy generator. It is reseeded for each update, as are the global generators of torch, NumPy and
        Python."""
        self._backend = backend
        self._base_set_up = False
        self._agent_names: list[str] = []  # in a game, the agents whose policy it trains

    @classmethod
    @abstractmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        """Build a new policy. The learner, each inference replica and `rollcast.load` all call this."""

    @classmethod
    def derive(cls, config: Config) -> Settings:
        """Return defaults that depend on other settings, as a nested dictionary.

        They override the presets, but not what the user has set.
        """
        return {}

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        """Raise `UsageError` if the algorithm cannot train on this env with these settings."""
        return None

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        """Return the dotted key of the minibatch size, such as `"ppo.minibatch"`, or None.

        Rollcast uses that size to choose the number of threads, and to estimate the memory needed.
        """
        return None

    @classmethod
    def warmup_steps(cls, config: Config) -> int:
        """Return the number of initial env steps that use uniformly random actions.

        In those steps, `log_probs` are 0, and `extras` describe an action that was not taken.
        """
        return 0

    def setup(self) -> None:
        """Create modules, optimisers and other state on `self`. In a subclass, call `super().setup()`.

        It also runs on a resume, before the checkpoint is loaded into what it has created.
        """
        self._base_set_up = True

    def rewards(self, horizon: Horizon) -> Array:
        """Return the rewards [T, N] to train on, which `update` then finds in `horizon.rewards`.

        Override it to shape rewards or to add an intrinsic reward. Logged returns are not affected.
        """
        return horizon.env_rewards.copy()

    def batch_columns(self, horizon: Horizon) -> dict[str, Any]:
        """Return extra arrays [T, N, ...] by name. PPO and `OffPolicy` add their rows to each batch."""
        return {}

    @abstractmethod
    def update(self, horizon: Horizon) -> None:
        """Train `self.policy` on one horizon: the latest `rollout.horizon` steps of every env."""

    def handover(self) -> dict[str, float]:
        """Return settings, by dotted key, for a later run that starts from this policy.

        They are stored in the policy file, and `--init-from` inherits them. SAC passes on its temperature in
        this way.
        """
        return {}

    def gradient_step(
        self,
        optimiser: Optimiser,
        loss: Loss,
        batch: Sliceable,
        lr: float,
        max_norm: float | None = None,
        forward: Forward | None = None,
    ) -> None:
        """Take one step of `optimiser` that minimises the scalar `loss(batch)`, at the learning rate `lr`.

        The loss gets the batch as tensors on the device. If given, `forward(batch)` runs first and may add
        fields to it, and the gradient's norm is clipped to `max_norm`. The loss may be called separately for
        each shard or slice of the batch, so it should be a mean over rows.
        """
        self._backend.gradient_step(optimiser, loss, batch, lr, max_norm, forward)

    def for_each_slice(self, function: Forward, batch: Sliceable) -> None:
        """Split the batch into `learner.threads` slices, and call `function` on them in parallel."""
        self._backend.for_each_slice(function, batch)

    def log(self, name: str, value: Any) -> None:
        """Log a number, or the mean of an array or a tensor, in the column `name` of progress.csv.

        The column holds the mean of all the values logged in one update. You may call it inside a loss.
        """
        self._backend.log(name, value)

    def latest(self, name: str) -> float:
        """Return the value that was last logged under `name` in this update."""
        return self._backend.latest(name)

    def hand_back(self, name: str, value: Tensor) -> None:
        """Pass a tensor out of a loss, such as its TD errors, for `handed_back` to return.

        Its first axis must have one entry for each row of the batch, or a length of 1.
        """
        self._backend.hand_back(name, value)

    def handed_back(self, name: str) -> Tensor | None:
        """Return the latest tensor that a loss has passed to `hand_back` in this update, or None.

        The tensors from the slices of one batch are concatenated.
        """
        return self._backend.handed_back(name)

    def tensors(self, arrays: Any) -> Any:
        """Convert an array, or a list of arrays, to tensors on the device.

        Doubles become float32, except in a list of an observation's parts.
        """
        if not isinstance(arrays, list):
            return on_device(narrowed(arrays), self.device)
        shapes = [part.stacked_shape(self.config.env.frame_stack) for part in self.spec.observation]
        is_observation = len(arrays) == len(shapes) and all(
            np.shape(array)[-len(shape) :] == shape for array, shape in zip(arrays, shapes, strict=True)
        )
        return on_device(arrays if is_observation else list(map(narrowed, arrays)), self.device)

    @staticmethod
    @torch.no_grad()
    def move_towards(target: nn.Module, source: nn.Module, share: float) -> None:
        """Update a target network by Polyak averaging: target ← target + share × (source − target).

        A `share` of 1 copies the parameters. Buffers are always copied.
        """
        torch._foreach_lerp_(_tensors(target, "_parameters"), _tensors(source, "_parameters"), float(share))
        if buffers := _tensors(target, "_buffers"):
            torch._foreach_copy_(buffers, _tensors(source, "_buffers"))


def _tensors(module: nn.Module, kind: str) -> list[Tensor]:
    """A module's parameters or buffers. Torch's own methods take ten times as long, in every step."""
    found: dict[int, Tensor] = {}
    for inner in (modules := [module]):
        modules += [child for child in inner._modules.values() if child is not None]
        for tensor in vars(inner)[kind].values():
            if tensor is not None:
                found[id(tensor)] = tensor
    return list(found.values())
