"""`/openapi.json`: `/act` and `/reward` for one policy's spaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.serving.policies import Policies, Served
from rollcast.serving.requests import MOST_NAME_LENGTH
from rollcast_proto.packing import LARGEST_REWARD
from rollcast_proto.spaces import Part

Schema = dict[str, Any]

_NAME = {"type": ["string", "integer"], "minLength": 1, "maxLength": MOST_NAME_LENGTH}
_NUMBER = {"type": "number", "minimum": -LARGEST_REWARD, "maximum": LARGEST_REWARD}
_BEARER = {"type": "http", "scheme": "bearer"}
_SECURITY = {"components": {"securitySchemes": {"token": _BEARER}}, "security": [{"token": []}]}
_REFUSALS = {
    "400": "A field is wrong.",
    "401": "The token is missing or wrong.",
    "404": "There is no such decision, or the server has no log.",
    "409": "The id belongs to a different request, or its decision already has a reward.",
    "410": "The session is unknown, finished or expired.",
    "413": "The body is too large.",
    "422": "The observation leads to no finite action.",
    "429": "Too many requests are waiting.",
    "507": "The log cannot be written, so the request changed nothing.",
}


def describe(policies: Policies, has_log: bool, has_token: bool) -> Schema:
    served = list({id(own): own for own in policies.by_name.values()}.values())
    observation = _either([_observation(own) for own in served])
    action = _either([_nested([(part, _leaf(part)) for part in own.spec.action]) for own in served])
    act = {
        "observation": observation | {"description": "One observation, as the env gives it."},
        "session": _NAME | {"description": "Names an episode. Without it, the episode has one step."},
        "reset": {"type": "boolean", "description": "True at the first step of a session's episode."},
        "id": _NAME | {"description": "Names this decision. A repeated request gets the same answer."},
    }
    if sizes := sorted({sum(own.spec.choices) for own in served} - {0}):
        masks = [
            _array({"enum": [0, 1, False, True]}, (size,)) | {"contains": {"enum": [1, True]}}
            for size in sizes
        ]
        act["mask"] = _either(masks) | {"description": "The masks of all discrete actions, concatenated."}
    if agents := policies.whole.spec.agents:
        act["agent"] = {"enum": list(agents)}
    needs_mask = served[0].spec.masked and not agents and policies.whole.config.policy.points_at is None
    required = ["observation", *["mask"] * needs_mask, *["agent"] * (len(served) > 1)]
    answer = _object({"action": action, "id": {"type": "string"}, "version": {"type": "integer"}})
    paths = {"/act": _operation("Choose an action.", _object(act, required), answer)}
    if has_log:
        flag = {"type": "boolean"}
        reward: Schema = {"id": _NAME, "reward": _NUMBER, "terminated": flag, "truncated": flag}
        reward |= {"observation": observation, "executed_action": action}
        kept = _object({"id": {"type": "string"}})
        paths["/reward"] = _operation("Give a decision's reward.", _object(reward, ["id", "reward"]), kept)
    info = {"title": "A Rollcast policy", "version": str(policies.version)}
    return {"openapi": "3.1.0", "info": info, "paths": paths} | (_SECURITY if has_token else {})


def _operation(summary: str, request: Schema, answer: Schema) -> Schema:
    def body(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    refusal = body(_object({"error": {"type": "string"}, "field": {"type": ["string", "null"]}}))
    responses = {status: refusal | {"description": text} for status, text in _REFUSALS.items()}
    responses["200"] = body(answer) | {"description": "Done."}
    required = body(request) | {"required": True}
    return {"post": {"summary": summary, "requestBody": required, "responses": responses}}


def _observation(served: Served) -> Schema:
    leaves: list[tuple[Part, Schema]] = []
    for place, part in enumerate(served.spec.observation):
        if place not in served.reader.unread:
            leaves.append((part, _leaf(part)))
        if place not in served.reader.unread and part.is_edges:
            links = _array({"type": "integer", "minimum": 0}, (2,))
            leaves.append((part.changed(path=(*part.path[:-1], "edge_links")), _list(links, part)))
    return _nested(leaves)


def _leaf(part: Part) -> Schema:
    if part.kind == "text":
        return {"type": "string", "maxLength": part.shape[0]}
    if part.kind == "items" and part.stacked:
        return _nested([(own, _list(_leaf(own), part)) for own in part.fields]) if part.fields else {}
    if part.kind == "items":
        return _list(_nested([(own, _leaf(own)) for own in part.fields]), part)
    if part.discrete:
        last = int(np.add(part.starts, part.sizes).max()) - 1
        return _array({"type": "integer", "minimum": min(part.starts), "maximum": last}, part.shape)
    number = _NUMBER if "float" in part.dtype else {"type": "integer"}
    low, high = part.bounds()
    if part.kind == "image":
        number = number | {"minimum": 0, "maximum": high[0]}
    elif len(low) and np.isfinite([low, high]).all():
        number = number | {"minimum": low.min(), "maximum": high.max()}
    return _array(number, part.shape)


def _nested(leaves: Sequence[tuple[Part, Schema]], depth: int = 0) -> Schema:
    if depth == len((first := leaves[0][0]).path):
        return leaves[0][1]
    keys = dict.fromkeys(part.path[depth] for part, _ in leaves)
    branches = {
        str(key): _nested([own for own in leaves if own[0].path[depth] == key], depth + 1) for key in keys
    }
    if first.nesting[depth] == "tuple":
        ordered = [branches.get(str(place), {}) for place in range(1 + max(map(int, branches)))]
        # Many tools misread `prefixItems`, which would also say that they come in this order.
        return _array({"anyOf": ordered}, (len(ordered),)) | {"description": "One of each, in this order."}
    return {"type": "object", "properties": branches, "required": list(branches)}


def _array(element: Schema, shape: Sequence[int]) -> Schema:
    for size in reversed(shape):
        element = {"type": "array", "items": element, "minItems": size, "maxItems": size}
    return element


def _list(item: Schema, part: Part) -> Schema:
    return {"type": "array", "items": item, "maxItems": part.shape[0]}


def _object(properties: Schema, required: Sequence[str] | None = None) -> Schema:
    listed = list(required or properties)
    return {"type": "object", "properties": properties, "required": listed, "additionalProperties": False}


def _either(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
