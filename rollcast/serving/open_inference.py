"""The Open Inference Protocol, with Triton's binary tensors. A model has the tensors of the ONNX export."""

import math
from typing import Any

import numpy as np
import orjson
import torch

from rollcast.serving.policies import Policies, Served
from rollcast.serving.requests import Refusal, parsed
from rollcast_proto.spaces import Array

MODEL = "policy"
HEADER_LENGTH = "Inference-Header-Content-Length"
MOST_ROWS = 1024
SERVER = {"name": "rollcast", "version": "1", "extensions": ["binary_tensor_data", "model_configuration"]}


def model_named(policies: Policies, name: str) -> Served:
    """The policy with this model name: `policy`, or `policy.NAME` if there are several."""
    models = {f"{MODEL}.{own}".rstrip("."): served for own, served in policies.by_name.items()}
    if name not in models:
        raise Refusal(404, "model", f"must be one of {', '.join(models)}.")
    return models[name]


def _datatype(array: Array) -> str:
    return array.dtype.name.upper().replace("FLOAT", "FP")


def metadata(served: Served, name: str, version: int) -> dict[str, Any]:
    sides = {
        side: [
            {"name": key, "datatype": _datatype(own), "shape": [-1, *own.shape[1:]]}
            for key, own in ports.items()
        ]
        for side, ports in zip(("inputs", "outputs"), served.portable.ports, strict=True)
    }
    return {"name": name, "versions": [str(version)], "platform": "rollcast", **sides}


def configuration(served: Served, name: str) -> dict[str, Any]:
    sides = {
        side: [
            {"name": key, "data_type": f"TYPE_{_datatype(own)}", "dims": own.shape[1:]}
            for key, own in ports.items()
        ]
        for side, ports in zip(("input", "output"), served.portable.ports, strict=True)
    }
    return {"name": name, "platform": "rollcast", "max_batch_size": MOST_ROWS, **sides}


def infer(
    served: Served, name: str, version: int, body: bytes, header_length: str | None
) -> tuple[bytes, bytes]:
    """Returns the response's JSON header, and the binary tensors that follow it."""
    try:
        cut = len(body) if header_length is None else int(header_length)
        request, portable = parsed(body[:cut], ("id", "parameters", "inputs", "outputs")), served.portable
        arrays = _inputs(request.get("inputs"), portable.ports[0], memoryview(body)[cut:])
        all_binary = (request.get("parameters") or {}).get("binary_data_output", False)
        wanted = {
            own["name"]: (own.get("parameters") or {}).get("binary_data", all_binary)
            for own in request.get("outputs") or [{"name": key} for key in portable.output_names]
        }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise Refusal(400, "inputs", "must list tensors with name, datatype, shape and data.") from None
    if not wanted.keys() <= set(portable.output_names):
        raise Refusal(400, "outputs", f"must be among {', '.join(portable.output_names)}.")
    try:
        with torch.no_grad():
            results = dict(zip(portable.output_names, portable(*map(torch.from_numpy, arrays)), strict=True))
    except (IndexError, RuntimeError):
        raise Refusal(400, "inputs", "have an index that is outside its space.") from None
    outputs, tail = [], []
    for key, is_binary in wanted.items():
        array = results[key].numpy()
        output = {"name": key, "datatype": _datatype(array), "shape": array.shape}
        if is_binary:
            outputs.append(output | {"parameters": {"binary_data_size": array.nbytes}})
            tail.append(array.tobytes())
        else:
            outputs.append(output | {"data": array.ravel().tolist()})
    answer = {"model_name": name, "model_version": str(version), "outputs": outputs}
    return orjson.dumps(answer | ({"id": request["id"]} if "id" in request else {})), b"".join(tail)


def _inputs(given: Any, ports: dict[str, Array], tail: memoryview) -> list[Array]:
    if sorted(own["name"] for own in given) != sorted(ports):
        raise Refusal(400, "inputs", f"must be {', '.join(ports)}.")
    arrays, rows = {}, given[0]["shape"][0]
    for own in given:
        port = ports[name := own["name"]]
        datatype, shape = _datatype(port), port.shape[1:]
        if own["datatype"] != datatype or own["shape"] != [rows, *shape] or not 0 < rows <= MOST_ROWS:
            raise Refusal(
                400, name, f"must be {datatype} of shape {['B', *shape]}, with B up to {MOST_ROWS}."
            )
        if size := (own.get("parameters") or {}).get("binary_data_size"):
            array, tail = np.frombuffer(tail[:size], port.dtype), tail[size:]
        else:
            array = np.array(own["data"])
        with np.errstate(all="ignore"):
            cast = array.astype(port.dtype) if array.dtype.kind in "biuf" else None
        size = math.prod(own["shape"])
        if cast is None or cast.size != size or (port.dtype.kind != "f" and (cast != array).any()):
            raise Refusal(400, name, "must have one number of its datatype for each element of its shape.")
        arrays[name] = cast.reshape(own["shape"])
    return [arrays[name] for name in ports]
