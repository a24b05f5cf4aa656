"""`policy.head`: a user's action head, which may choose the elements of an action autoregressively."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollcast_policy.networks.distributions import MASKED
from rollcast_proto.config import PolicyConfig
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec, Part
from rollcast_runtime.usercode import load_object, users_code


class ActionHead(nn.Module):
    """The base class of a module that chooses an action from a policy's features, element by element.

    Subclass it, define `forward`, and name your class in `policy.head`. Later elements may depend on earlier
    ones, which makes the policy autoregressive. Sampling, greedy actions, log-probabilities and the export
    all run the same `forward`. The entropy is the sum of each element's, given the earlier choices.

    Rollcast does not initialise a head, so start its output layers near zero.
    """

    def __init__(self, inputs: int, spec: EnvSpec) -> None:
        """Call this first in your own `__init__`. `inputs` is the width of the features."""
        super().__init__()
        self.spec = spec
        """The env's spaces. `spec.choices` has the size of each discrete element of the action."""

    def forward(self, features: Tensor, observations: Any, choose: Callable[..., Tensor]) -> None:
        """Choose the action by calling `choose` for each of its elements, and return nothing.

        `features` is [B, inputs]. `observations` holds the unnormalised parts, by position or by key. A
        `Discrete` has the shape [B, 1], a `MultiDiscrete` is flat, an image has its channels first, and
        stacked frames are concatenated on the second axis. A part that only the critic sees is None.

        - `choose(logits, mask=None)` returns the index [B] of the next discrete element, with a Dict's keys
          in sorted order. The env's mask applies too, and alone if the two together allow nothing.
        - `choose(mean, log_std)` returns the next n Box elements [B, n], scaled so that the bounds are ±1.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method forward(features, observations, choose)."
        )


class Heads(NamedTuple):
    """The parameters of an action's distribution. With a user's head, they depend on its earlier choices."""

    mean: Any  # [B, Box elements], or None if there are none
    logits: Any  # [B, discrete choices], or None
    log_std: Any  # shaped like `mean`


BoxRule = Callable[[Tensor, Tensor, Tensor, slice], Tensor]
"""Maps the mean, log standard deviation and noise of a slice of Box columns to their bounded values."""


def make_head(settings: PolicyConfig, inputs: int, spec: EnvSpec) -> ActionHead | None:
    if settings.head is None:
        return None
    if settings.points_at is not None:
        raise UsageError("policy.points_at is itself a head, so it excludes policy.head. Unset one.")
    kind = load_object(settings.head, "policy.head")
    if not (isinstance(kind, type) and issubclass(kind, ActionHead)):
        raise UsageError(f"policy.head {settings.head} must be a subclass of rollcast.ActionHead.")
    with users_code(f"policy.head {settings.head}"):
        head = kind(inputs, spec)
    for place, part in enumerate(spec.observation):
        if any(starts := _starts(part)):
            head.register_buffer(f"_starts_{place}", torch.tensor(starts), persistent=False)
    return head


def _starts(part: Part) -> list[int]:
    """The `start` of each column of a frame or an item, which the wire subtracts to count from 0."""
    if part.kind != "items":
        return list(part.starts)
    fields = (field.starts or [0] * field.size for field in part.fields)
    return [0] * (1 + 2 * part.is_edges) + [start for own in fields for start in own]


def _add_starts(head: ActionHead, place: int, part: Part, x: Tensor) -> Tensor:
    starts: Tensor | None = getattr(head, f"_starts_{place}", None)
    if starts is None:
        return x
    if part.kind == "items":
        return x + x[..., :1] * starts.to(x.dtype)  # padding stays 0
    return x + torch.cat([starts] * (int(x.shape[1]) // len(starts)))  # for each frame of a stack


class _ByKey(list[Any]):
    """A head's observations, by position or key. A critic-only part is None, as it is in deployment."""

    def __init__(self, settings: PolicyConfig, spec: EnvSpec, parts: Sequence[Tensor]) -> None:
        super().__init__(
            None if settings.hides(p) else x for p, x in zip(spec.observation, parts, strict=True)
        )
        self._places = {part.name: place for place, part in enumerate(spec.observation)}

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._places[key] if isinstance(key, str) else key)


class Chooser:
    """One call of a head. `choose` returns the `given` actions, a sample from `noise`, or the mode."""

    def __init__(
        self, spec: EnvSpec, masks: Tensor | None, box: BoxRule, noise: Tensor | None, given: Tensor | None
    ) -> None:
        """The Box elements of `given` [B, width] are scaled so that their bounds are ±1."""
        self._spec = spec
        self._masks = masks
        self._box = box
        self._noise = noise
        self._given = given
        self._offsets = list(accumulate(spec.choices, initial=0))
        self._params = Heads([], [], [])
        self._boxes = 0  # the Box elements so far

    def run(self, head: ActionHead, settings: PolicyConfig, features: Tensor, raw: Sequence[Tensor]) -> Heads:
        spec, self._name = self._spec, f"policy.head {settings.head}"
        raw = [_add_starts(head, place, spec.observation[place], x) for place, x in enumerate(raw)]
        with torch.autocast(features.device.type, enabled=False):  # logits need full precision
            head(features.float(), _ByKey(settings, spec, raw), self.choose)
        if (self._boxes, len(self._params.logits)) != (spec.continuous, len(spec.choices)):
            raise self._error(f"chose {self._boxes} Box and {len(self._params.logits)} discrete elements")
        return Heads(*(torch.cat(own, 1) if own else None for own in self._params))

    def choose(
        self, logits: Any = None, log_std: Any = None, *, mask: Any = None, mean: Any = None
    ) -> Tensor:
        """The second positional argument is a mask if it is not float, or if no Box element is left."""
        box_is_left = self._boxes < self._spec.continuous
        if isinstance(log_std, Tensor) and not (log_std.is_floating_point() and box_is_left):
            mask, log_std = log_std, None
        first = logits if mean is None else mean
        if not (isinstance(first, Tensor) and first.ndim == 2 and first.is_floating_point()):
            raise self._error("gave `choose` no floats of the shape [B, n]")
        return self._discrete(first, mask) if log_std is None else self._continuous(first, log_std)

    def _continuous(self, mean: Tensor, log_std: Tensor | float) -> Tensor:
        columns = slice(self._boxes, self._boxes + int(mean.shape[1]))
        if columns.stop > self._spec.continuous:
            raise self._error(f"chose {columns.stop} Box elements")
        self._boxes = columns.stop
        self._params.mean.append(mean)
        self._params.log_std.append(log_std := torch.zeros_like(mean) + log_std)
        if self._given is not None:
            return self._given[:, columns]
        noise = torch.zeros_like(mean) if self._noise is None else self._noise[:, columns]
        return self._box(mean, log_std, noise, columns)

    def _discrete(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        spec, element = self._spec, len(self._params.logits)
        if spec.choices[element : element + 1] != (int(logits.shape[1]),):
            raise self._error(f"gave {logits.shape[1]} logits for the discrete element {element}")
        first, end = self._offsets[element : element + 2]
        allowed = None if self._masks is None else self._masks[:, first:end]
        if mask is not None:
            if mask.shape[1:] != logits.shape[1:]:
                raise self._error(f"gave a mask {list(mask.shape)} for logits {list(logits.shape)}")
            both = (mask != 0).float() if allowed is None else (mask != 0).float() * allowed.float()
            # Where the two masks together allow nothing, only the env's mask applies.
            is_empty = (both.amax(1, keepdim=True) == 0).float()
            allowed = both + is_empty * (1 if allowed is None else allowed.float()) > 0
        logits = logits if allowed is None else torch.where(allowed, logits, MASKED)
        self._params.logits.append(logits)
        if self._given is not None:
            return self._given[:, spec.continuous + element].long()
        if self._noise is not None:
            logits = logits + self._noise[:, spec.continuous + first : spec.continuous + end]
        return logits.argmax(1)

    def _error(self, what: str) -> UsageError:
        return UsageError(
            f"{self._name} {what}, but the action has {self._spec.continuous} Box elements, and discrete "
            f"ones with {list(self._spec.choices)} choices. Call choose(logits) for each discrete element "
            "in that order, and choose(mean, log_std) for a Box."
        )
