"""Converting a request's JSON to arrays in the wire format. A refusal names the field that is wrong."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from gymnasium.spaces import GraphInstance

from rollcast_proto.errors import UsageError
from rollcast_proto.gate import nest
from rollcast_proto.nesting import value_at
from rollcast_proto.packing import LARGEST_REWARD, BadValue, pack_action, pack_mask, pack_part
from rollcast_proto.padding import label
from rollcast_proto.spaces import Array, EnvSpec, Part

MOST_NAME_LENGTH = 200
_NOT_FOUND = KeyError, IndexError, TypeError


class Refusal(Exception):
    def __init__(self, status: int, field: str | None, text: str) -> None:
        super().__init__(f"{field} {text}" if field else text)
        self.status, self.field = status, field


def parsed(body: bytes, allowed: Collection[str]) -> dict[str, Any]:
    """The body's fields. Unknown ones are refused, since a misspelled `session` would change the answer."""
    try:
        fields = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refusal(400, "body", f"is not JSON: {error}. A number must be finite.") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "body", "must be a JSON object.")
    for field in fields:
        if field not in allowed:
            raise Refusal(400, field[:MOST_NAME_LENGTH], f"is unknown. The fields are: {', '.join(allowed)}.")
    return fields


def name_in(fields: dict[str, Any], field: str) -> str | None:
    if (value := fields.get(field)) is None:
        return None
    if type(value) not in (str, int) or not 0 < len(str(value)) <= MOST_NAME_LENGTH:
        raise Refusal(400, field, f"must be a whole number, or text of 1 to {MOST_NAME_LENGTH} characters.")
    return str(value)


def flag_in(fields: dict[str, Any], field: str) -> bool:
    if not isinstance(value := fields.get(field), bool | None):
        raise Refusal(400, field, "must be true or false.")
    return bool(value)


def reward_in(fields: dict[str, Any]) -> float:
    if type(reward := fields.get("reward")) not in (int, float) or abs(reward or 0) > LARGEST_REWARD:
        raise Refusal(400, "reward", "must be one number that float32 can hold.")
    return float(reward or 0)


@dataclass(frozen=True)
class Reader:
    """Reads one policy's observations, masks and actions. The `unread` parts are left as zeros."""

    spec: EnvSpec
    unread: Collection[int] = ()

    def frames(self, observation: Any) -> list[Array]:
        return [
            np.zeros(part.wire_shape, part.wire_dtype) if place in self.unread else _frame(part, observation)
            for place, part in enumerate(self.spec.observation)
        ]

    def mask(self, mask: Any) -> Array | None:
        if mask is None:
            return None
        try:
            if not self.spec.choices:
                raise BadValue("the policy has no discrete action. Leave it out")
            return pack_mask(self.spec, _mask_arrays(mask))
        except (ValueError, TypeError, RecursionError) as error:
            why = error if isinstance(error, BadValue) else "it must hold true and false, or 1 and 0"
            raise Refusal(400, "mask", f"is not usable: {why}.") from None

    def action(self, action: Any) -> Array:
        try:
            return pack_action(self.spec, action)
        except (UsageError, OverflowError):
            listed = ", ".join(map(str, self.spec.action))
            raise Refusal(400, "executed_action", f"is not in the action space ({listed}).") from None


def _mask_arrays(mask: Any) -> Any:
    if isinstance(mask, dict):
        return {key: _mask_arrays(own) for key, own in mask.items()}
    if isinstance(mask, list) and any(isinstance(own, list | dict | None) for own in mask):
        return tuple(map(_mask_arrays, mask))
    if mask is not None and not np.isin(mask := np.array(mask, ndmin=1), (0, 1)).all():
        raise ValueError
    return mask


def _frame(part: Part, observation: Any) -> Array:
    field = label("observation", part)
    try:
        if part.kind == "items":
            value = _items(part, field, observation)
        else:
            value = value_at(observation, part.path)
            value = value if part.kind == "text" else _numbers(part, field, value, part.shape)
            if part.kind == "vector":
                return value.astype(part.wire_dtype).reshape(part.wire_shape)
        alone = part.model_copy(update={"path": part.path[-1:], "nesting": part.nesting[-1:]})
        holder = value if not part.path or part.nesting[-1] == "graph" else {part.path[-1]: value}
        return pack_part(alone, holder).astype(part.wire_dtype)
    except _NOT_FOUND:
        raise Refusal(400, field, f"is missing, or is not ({part}).") from None
    except (BadValue, UsageError) as error:
        raise Refusal(400, field, f"is not ({part}): {str(error).partition('. ')[0]}.") from None


def _numbers(part: Part, field: str, value: Any, shape: tuple[int, ...]) -> Array:
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise Refusal(400, field, f"must be numbers in the shape {list(shape)}.")
    if array.shape != shape:
        if array.size != np.prod(shape) or array.size > 1:
            raise Refusal(400, field, f"has the shape {list(array.shape)}, but must have {list(shape)}.")
        array = array.reshape(shape)
    if "float" in part.dtype:
        if array.size and not abs(array).max() <= LARGEST_REWARD:
            raise Refusal(400, field, "has a number that is too large for float32.")
        return array
    with np.errstate(invalid="ignore"):
        whole = array.astype(bool if part.kind == "bits" else part.dtype)
    if (whole != array).any():
        raise Refusal(400, field, f"must be whole numbers that fit ({part}).")
    return whole


def _items(part: Part, field: str, observation: Any) -> Any:
    """A Sequence or a Graph, as its env would give it."""

    def with_arrays(items: Any, count: tuple[int, ...]) -> Any:
        arrays = [
            (own, _numbers(own, field, value_at(items, own.path), (*count, *own.shape)))
            for own in part.fields
        ]
        return nest(sorted(arrays, key=lambda leaf: leaf[0].path)) if arrays else None

    def stacked(items: Any) -> Any:
        return with_arrays(items, (len(value_at(items, part.fields[0].path)),)) if part.fields else None

    if part.nesting[-1:] != ("graph",):
        items = value_at(observation, part.path)
        if not part.stacked and not isinstance(items, list):
            raise TypeError
        if not part.stacked and len(items) > part.shape[0]:
            raise Refusal(400, field, f"has {len(items)} items, and the policy takes up to {part.shape[0]}.")
        return stacked(items) if part.stacked else [with_arrays(own, ()) for own in items]
    graph = value_at(observation, part.path[:-1])
    graph = dict(zip(GraphInstance._fields, graph, strict=False)) if isinstance(graph, list) else graph
    if not part.is_edges:
        return GraphInstance(stacked(graph["nodes"]), None, None)
    links, nodes = graph["edge_links"] or [], graph["nodes"]
    while isinstance(nodes, dict):
        nodes = next(iter(nodes.values()), [])
    pairs = _numbers(_LINKS, field, links, (len(links), 2))
    return GraphInstance(np.zeros(len(nodes)), stacked(graph["edges"]) if links else None, pairs)


_LINKS = Part(kind="vector", shape=(2,), dtype="int64")
