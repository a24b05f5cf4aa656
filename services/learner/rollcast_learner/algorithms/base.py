"""The class that every algorithm is: its settings, presets, checks, policy and update."""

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
    """What does the work behind an algorithm's `log`, `gradient_step` and `for_each_slice`."""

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
    """Let a loss be recorded once and replayed without Python, on several threads.

    It should be a mean over rows. A subclass that overrides the method runs in plain torch, unless it is
    marked too.
    """
    vars(method)["compiled"] = True
    return method


class Algorithm(Configurable, ABC):
    """Define `make_policy` and `update`. Whatever you keep on `self` is checkpointed.

    A nested class `Settings`, of `AlgorithmSettings`, becomes a table of the config. It has the name of
    your class in lower case, or the one in `table`.
    """

    presets: ClassVar[Mapping[str, Settings]] = {}
    """Defaults by kind of env, such as `any` or `pictures`. A specific one beats any class's general one."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Logged names that have a column from the start, and end the run if they are not finite."""
    headline: ClassVar[tuple[str, ...]] = ()
    """The few logged names that the terminal shows. Unset, the first three `columns`."""
    network_keys: ClassVar[tuple[str, ...]] = ()
    """Its own settings that shape the policy, which `--init-from` therefore inherits."""
    trains_games: ClassVar[bool] = False
    """Whether it can train a game's agents. There is then one of it for each policy, and a horizon's N
    columns are that policy's agents in every env. Each holds the agent's own steps, and then padding."""
    transient: ClassVar[tuple[str, ...]] = ()
    """Attributes that are not checkpointed, since `setup` makes them and training does not need them."""
    needs_rewards: ClassVar[bool] = True
    """Whether a data set must have rewards and the ends of its episodes."""
    dataset: ReplayBuffer | None = None
    """With `--data`, its steps. They are there in `setup`, and are not checkpointed."""
    held_out: ReplayBuffer | None = None
    """The steps that the setting `held_out` keeps out of `dataset`."""

    def __init__(self, config: Config, policy: Policy, device: torch.device, backend: Backend) -> None:
        self.config = config
        """In `update`, every schedule in it has its present value."""
        self.spec = policy.spec
        self.policy = policy
        self.device = device
        self.random: np.random.Generator
        """Seeded anew for each update. So are the global generators of torch, NumPy and Python."""
        self._backend = backend
        self._base_set_up = False
        self._agent_names: list[str] = []  # in a game, those whose policy it trains

    @classmethod
    @abstractmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        """A new policy. The learner, each replica and `rollcast.load` call this."""

    @classmethod
    def derive(cls, config: Config) -> Settings:
        """Defaults that follow from other settings. What the user has set lies over them."""
        return {}

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        """Raise UsageError if it cannot train on this env with these settings."""
        return None

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        """The setting with the rows of a gradient step, for choosing threads and for checking memory."""
        return None

    @classmethod
    def warmup_steps(cls, config: Config) -> int:
        """For so many steps the envs get uniform actions, and not the policy's."""
        return 0

    def setup(self) -> None:
        """Make modules, optimisers and other state. On resume it runs again, before they are restored."""
        self._base_set_up = True

    def rewards(self, horizon: Horizon) -> Array:
        """The rewards [T, N] that `update` finds in `horizon.rewards`. Scores stay the env's own."""
        return horizon.env_rewards.copy()

    def batch_columns(self, horizon: Horizon) -> dict[str, Any]:
        """Arrays [T, N, ...] by name, whose rows PPO's and an off-policy algorithm's batches then have."""
        return {}

    @abstractmethod
    def update(self, horizon: Horizon) -> None:
        """Train `self.policy` on one horizon."""

    def handover(self) -> dict[str, float]:
        """By dotted key, settings for a run that starts from this policy. They go into the policy's file."""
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
        """One step against the scalar `loss(batch)`, with the gradient scaled down to `max_norm`.

        The batch reaches the loss as tensors on the device. `forward(batch)` may first add to it. With
        `learner.shards`, the loss is called for each shard, and so it should be a mean over rows.
        """
        self._backend.gradient_step(optimiser, loss, batch, lr, max_norm, forward)

    def for_each_slice(self, function: Forward, batch: Sliceable) -> None:
        """Call `function` with each of the batch's `learner.threads` slices, several at a time."""
        self._backend.for_each_slice(function, batch)

    def log(self, name: str, value: Any) -> None:
        """Add a number, or the mean of an array or a tensor, to a column of progress.csv.

        The column has the mean over the update.
        """
        self._backend.log(name, value)

    def latest(self, name: str) -> float:
        """The value that was last logged under this name, in this update."""
        return self._backend.latest(name)

    def hand_back(self, name: str, value: Tensor) -> None:
        """In a loss, keep a tensor for `handed_back`. Its first axis is the batch's rows, or is 1 long."""
        self._backend.hand_back(name, value)

    def handed_back(self, name: str) -> Tensor | None:
        """What the latest loss to do so has handed back in this update, joined over its batch's slices."""
        return self._backend.handed_back(name)

    def tensors(self, arrays: Any) -> Any:
        """An array, or a list of arrays, on the device. Doubles become float32, except in observations."""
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
        """Move a target network this share of the way to the one that it follows."""
        torch._foreach_lerp_(_tensors(target, "_parameters"), _tensors(source, "_parameters"), float(share))
        if buffers := _tensors(target, "_buffers"):
            torch._foreach_copy_(buffers, _tensors(source, "_buffers"))


def _tensors(module: nn.Module, kind: str) -> list[Tensor]:
    """`parameters()` and `buffers()` take ten times as long, which shows in every gradient step."""
    found: dict[int, Tensor] = {}
    for inner in (modules := [module]):
        modules += [child for child in inner._modules.values() if child is not None]
        for tensor in vars(inner)[kind].values():
            if tensor is not None:
                found[id(tensor)] = tensor
    return list(found.values())
