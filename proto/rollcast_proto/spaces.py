"""An env's spaces as the services see them: flat lists of parts, with no simulator behind them."""

import math
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Array = NDArray[Any]
Family = Literal["atari", "robot", "other"]
Size = Annotated[int, Field(ge=1)]

DTYPE_NAMES = r"^(bool|u?int(8|16|32|64)|float(16|32|64))$"

FLOAT32_INTEGERS = 2**24
"""Float32 holds every integer up to this one."""

SMALLEST_IMAGE = 16
"""Anything narrower is a grid of codes, such as MiniGrid's 7×7×3, and goes through dense layers."""


def image_layout(shape: tuple[int, ...]) -> tuple[int, int, bool] | None:
    """The height, the width and whether the channels come last, if `shape` could be an image's."""
    if not 2 <= len(shape) <= 4:
        return None
    channels_last = len(shape) > 2 and shape[-1] < SMALLEST_IMAGE
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    return (height, width, channels_last) if min(height, width) >= SMALLEST_IMAGE else None


class Part(BaseModel):
    """One leaf of a possibly nested space.

    `vector` is a Box, `image` a Box that holds an image, `choice` a Discrete or MultiDiscrete, and
    `bits` a MultiBinary. `shape` and `dtype` are the env's own; the wire's are derived from them.
    `raw` is an array that is already as on the wire, which games use.

    `text` is UTF-8, padded with zeros. `items` is a Sequence, or a Graph's nodes or its edges, as a table
    with a row for each up to a bound. A row has 1, then an edge's two nodes, and then the item's `fields`,
    with the choices last. The rows after the last item are zeros.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: tuple[str | int, ...] = ()
    nesting: tuple[Literal["dict", "tuple", "graph"], ...] = ()
    kind: Literal["vector", "image", "choice", "bits", "raw", "items", "text"]
    shape: tuple[Size, ...]
    dtype: str = Field(pattern=DTYPE_NAMES)
    # Per element for an action's Box, with None for no bound; one value for a whole image, or for an
    # observation's Box of integers.
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()
    # Per element for `choice` and `bits`.
    sizes: tuple[Size, ...] = ()
    starts: tuple[int, ...] = ()
    wide: bool = False  # float32 would lose digits, so it keeps 64 bits until it is centred or embedded
    channels_last: bool = False
    central: bool = False  # a game's whole state, which only the critic sees
    fields: tuple["Part", ...] = ()  # the fields of one item, for `items`
    stacked: bool = False  # the env gives each field as an array with a row for each item

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.path) != len(self.nesting):
            raise ValueError("path and nesting differ in length")
        if self.discrete and not len(self.sizes) == len(self.starts) == self.size:
            raise ValueError("a discrete part needs a size and a start per element")
        if self.kind == "image" and (len(self.shape) < 2 + self.channels_last or len(self.high) != 1):
            raise ValueError("an image needs a height, a width and a highest value")
        return self

    @cached_property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def discrete(self) -> bool:
        return self.kind in ("choice", "bits")

    @cached_property
    def padded(self) -> bool:
        return self.kind in ("items", "text")

    @cached_property
    def is_edges(self) -> bool:
        return self.nesting[-1:] == ("graph",) and self.path[-1] == "edges"

    @cached_property
    def field_columns(self) -> list[slice]:
        """For each of `fields`, its columns of a row."""
        ends = list(accumulate((field.size for field in self.fields), initial=1 + 2 * self.is_edges))
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def form(self) -> "Part":
        """This part without the details that no weight depends on. Parts of equal form are compatible."""
        if self.padded:
            fields = tuple(field.form for field in self.fields)
            return self.changed(shape=(1, *self.shape[1:]), fields=fields, wide=False)
        return self.changed(low=(), high=(), dtype="float32", wide=False) if self.kind == "vector" else self

    def changed(self, **changes: Any) -> "Part":
        return Part(**self.model_dump() | changes)

    @cached_property
    def wire_shape(self) -> tuple[int, ...]:
        """One frame on the wire. Images are (C, H, W), and nothing is a scalar."""
        if self.kind == "image":
            height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
            return (self.size // (height * width), height, width)
        return (self.size,) if self.kind == "choice" else self.shape or (1,)

    @cached_property
    def image_shape(self) -> tuple[int, int, int] | None:
        """(C, H, W) if this Box is shaped like an image. A small oblong with no channels is a table."""
        if self.kind not in ("vector", "image") or not (layout := image_layout(self.shape)):
            return None
        height, width, _ = layout
        is_table = len(self.shape) == 2 and height != width and min(height, width) < 2 * SMALLEST_IMAGE
        return None if is_table else (self.size // (height * width), height, width)

    @cached_property
    def wire_dtype(self) -> np.dtype[Any]:
        if self.kind in ("choice", "raw", "text"):
            return np.dtype(np.int64 if self.kind == "choice" else self.dtype)
        if self.wide:
            return np.dtype(np.float64 if "float" in self.dtype else np.int64)
        compact = self.kind == "bits" or (self.kind == "image" and self.dtype == "uint8")
        return np.dtype(np.uint8 if compact else np.float32)

    def is_under(self, key: str) -> bool:
        """Whether `key` names this part, or a space that holds it."""
        return f"{self.name}.".startswith(f"{key}.")

    def is_pointed_at(self, key: str | None) -> bool:
        """Whether `policy.points_at` names this Sequence or Graph, which if unnested is `observation`."""
        own = self.path[:-1] if self.nesting[-1:] == ("graph",) else self.path
        return (
            self.kind == "items" and not self.is_edges and key == (".".join(map(str, own)) or "observation")
        )

    def stacked_shape(self, frames: int) -> tuple[int, ...]:
        """Frames are joined along the first axis, oldest first."""
        first, *rest = self.wire_shape
        return (frames * first, *rest)

    def bounds(self) -> tuple[Array, Array]:
        low = [-math.inf if value is None else value for value in self.low]
        high = [math.inf if value is None else value for value in self.high]
        return np.array(low), np.array(high)

    def __str__(self) -> str:
        label = f"{self.name}: " if self.path else ""
        if self.padded:
            what = "bytes of text" if self.kind == "text" else f"items ({', '.join(map(str, self.fields))})"
            return f"{label}up to {self.shape[0]} {what}"
        options = f" of {_listed(self.sizes)}" if self.kind == "choice" else ""
        first = f" from {_listed(self.starts)}" if any(self.starts) else ""
        low, high = self.bounds()
        bounds = f" from {_listed(low)} to {_listed(high)}" if self.low else ""
        return f"{label}{self.kind}{options}{first} {list(self.shape)} {self.dtype}{bounds}"


def _listed(values: Any) -> str:
    """Format values as a list, or as one number if all are equal."""
    texts = [
        f"{value:.9g}" if float(np.float32(value)) != value else str(np.float32(value)) for value in values
    ]
    texts = [text.removesuffix(".0") for text in texts]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts[:32])}{', ...' * (len(texts) > 32)}]"


def _stored_family(family: Any) -> Any:
    """Map the three families that only files up to format 3 have to `other`."""
    return "other" if family in ("classic", "mujoco", "board") else family


class EnvSpec(BaseModel):
    """An env's observation and action spaces, each as a flat tuple of parts.

    This is all that the learner and the inference replicas know about the env. An action is one float32 row:
    every Box element, unclipped, and then every discrete element as an index from 0. A mask is one bool row
    with the choices of every discrete element in turn.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Annotated[Family, BeforeValidator(_stored_family)]
    observation: tuple[Part, ...] = Field(default=(), min_length=1, validate_default=True)
    action: tuple[Part, ...] = Field(default=(), min_length=1, validate_default=True)
    masked: bool = False
    unsorted_choices: bool = False  # a Dict lists its discrete actions in another order than the wire's
    sticky_actions: float = 0.0
    # For a game of several agents, which travels as one env: see `rollcast_proto.games`.
    agents: tuple[str, ...] = ()
    kinds: tuple["Kind", ...] = ()
    turns: bool = False

    @model_validator(mode="before")
    @classmethod
    def _join_kinds(cls, fields: Any) -> Any:
        """Derive a game's observation and action from those of its agents."""
        if not (isinstance(fields, dict) and fields.get("kinds")):
            return fields
        kinds = [Kind.model_validate(kind) for kind in fields["kinds"]]
        arrays: list[tuple[tuple[int, ...], Any]] = []
        for kind in kinds:
            count, spec = len(kind.agents), kind.spec
            arrays += [((count, *p.wire_shape), p.wire_dtype) for p in spec.observation if not p.central]
            arrays += [((count, sum(spec.choices)), "bool")] if spec.masked else []
        arrays += [(part.wire_shape, part.wire_dtype) for part in kinds[0].spec.observation if part.central]
        arrays.append(((sum(len(kind.agents) for kind in kinds), 2), "float32"))
        observation = [
            Part(path=(place,), nesting=("tuple",), kind="raw", shape=shape, dtype=str(dtype))
            for place, (shape, dtype) in enumerate(arrays)
        ]
        unbounded = (None,) * sum(len(kind.agents) * kind.spec.action_width for kind in kinds)
        action = Part(kind="vector", shape=(len(unbounded),), dtype="float32", low=unbounded, high=unbounded)
        return fields | {"kinds": kinds, "observation": observation, "action": [action]}

    @property
    def views(self) -> tuple["EnvSpec", ...]:
        """The spaces that policies are built for: the env's own, or those of each kind of agent."""
        return tuple(kind.spec for kind in self.kinds) or (self,)

    @property
    def form(self) -> Any:
        """The properties on which two reports of one env must agree, even if their padding differs."""
        views = [([part.form for part in view.observation], view.action, view.masked) for view in self.views]
        return self.family, self.sticky_actions, self.agents, self.turns, views

    def changed(self, **changes: Any) -> "EnvSpec":
        return EnvSpec(**self.model_dump() | changes)

    @cached_property
    def item_bounds(self) -> dict[str, int]:
        """The maximum length of each set, graph or text, by name."""
        parts = [part for view in self.views for part in view.observation if part.padded]
        return {part.name: part.shape[0] for part in parts}

    @cached_property
    def continuous(self) -> int:
        """The number of Box elements in an action."""
        return sum(part.size for part in self.action if not part.discrete)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of choices for each discrete element of an action."""
        return tuple(size for part in self.action for size in part.sizes)

    @cached_property
    def action_width(self) -> int:
        """The number of Box and discrete elements in an action."""
        return self.continuous + len(self.choices)

    @cached_property
    def goal_parts(self) -> tuple[int, int] | None:
        """The indices of `achieved_goal` and `desired_goal`, if the observation has both, in one shape."""
        places = {part.path: place for place, part in enumerate(self.observation)}
        achieved, desired = places.get(("achieved_goal",)), places.get(("desired_goal",))
        if achieved is None or desired is None:
            return None
        one, other = (
            (part.wire_shape, part.wire_dtype)
            for part in (self.observation[achieved], self.observation[desired])
        )
        return (achieved, desired) if one == other else None

    def action_bounds(self) -> tuple[Array, Array]:
        """The lower and upper bounds of the action's Box elements."""
        pairs = [part.bounds() for part in self.action if not part.discrete]
        return np.concatenate([low for low, _ in pairs]), np.concatenate([high for _, high in pairs])

    def action_span(self) -> tuple[Array, Array]:
        """The centre and half-range of each Box element of the action, or 0 and 1 if it is unbounded."""
        if not self.continuous:
            return np.zeros(0, np.float32), np.ones(0, np.float32)
        low, high = self.action_bounds()
        finite = np.isfinite(low) & np.isfinite(high)
        low = np.where(finite, low, -1)
        high = np.where(finite, high, 1)
        return ((high + low) / 2).astype(np.float32), ((high - low) / 2).astype(np.float32)

    def __str__(self) -> str:
        if self.kinds:
            return "; ".join(f"{', '.join(kind.agents)} with {kind.spec}" for kind in self.kinds)
        observation, action = (", ".join(map(str, parts)) for parts in (self.observation, self.action))
        return f"observations ({observation}), {'masked ' if self.masked else ''}actions ({action})"


class Kind(BaseModel):
    """The agents of a game that have the same spaces."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    agents: tuple[str, ...]
    spec: EnvSpec
