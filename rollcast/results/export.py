"""`rollcast export --onnx`: the greedy policy as one file that takes and gives the env's own values."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from rollcast.agent import Agent
from rollcast.loading import load
from rollcast.outputs import require_replaceable, writing
from rollcast.results.portable import Portable
from rollcast_policy.compiler.graph import open_session
from rollcast_proto.errors import RollcastError, missing_extra
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.files import replace_file

_CHECKED_BATCHES = (1, 7, 64)


def export_onnx(run: Path, path: Path, at: str = "last", agent: str | None = None) -> str:
    """Write the file, and describe its inputs and outputs. Several policies get a file each."""
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise missing_extra("rollcast export", "onnx") from None
    whole = load(run, at)
    if agent is not None or len(whole.policies) < 2:
        return _export(whole.of(agent), path)
    files = {
        path.with_stem(f"{path.stem}.{quote(name, safe='')}"): own for name, own in whole.policies.items()
    }
    return "\n".join(_export(own, file) for file, own in files.items())


def _export(saved: Agent, path: Path) -> str:
    require_replaceable(path, ".onnx")  # before the conversion, which is slow
    module, random = Portable(saved).eval().requires_grad_(False), np.random.default_rng(0)
    model = convert(module, [torch.from_numpy(array) for array in module.example(3, random)])
    metadata = about(saved)
    model.metadata_props.add(key="rollcast", value=json.dumps(metadata))
    data = model.SerializeToString()
    session = open_session(data)
    if any(isinstance(port.shape[0], int) for port in session.get_inputs()):
        raise RollcastError(
            "this policy fixes its batch size, as len(x) does in an export. Write x.shape[0] instead."
        )
    _require_agreement(module, session, random)
    with writing(path, ".onnx"):
        replace_file(path, data)
    ports = [("input", session.get_inputs()), ("output", session.get_outputs())]
    lines = [f"  {way} {p.name}: {p.type} {p.shape}" for way, items in ports for p in items]
    return "\n".join(
        [str(path), *lines, "The caller must:", *(f"  - {duty}" for duty in metadata["caller_must"])]
    )


def about(saved: Agent) -> dict[str, Any]:
    """The export's metadata. `caller_must` lists the preprocessing that the export leaves to its caller."""
    config, spec = saved.config, saved.spec
    env = without_secrets(config.env.model_dump(mode="json"))
    atari = config.atari.model_dump() if spec.family == "atari" else None
    padding = "copies of it" if env["frame_padding"] == "first" else env["frame_padding"]
    stacks = env["frame_stack"] > 1
    duties = {
        f"make the env with the arguments {env['kwargs']}": env["kwargs"],
        f"preprocess Atari's frames as in training, with {atari}": atari,
        **{
            f"apply wrapper {place}, counted from the innermost, to observations and actions: {wrapper}": True
            for place, wrapper in enumerate(env["wrappers"], 1)
        },
        "append the episode's number of steps so far to the observation": env["add_timestep"],
        f"stack the last {env['frame_stack']} observations, oldest first, as rollcast.make_env does": stacks,
        f"fill the stack before an episode's first observation with {padding}": stacks,
        "give the env's action mask as `mask`": spec.masked,
        "give zeros as `state` as an episode starts, and then each `next_state`": saved.module.state_size,
        "check `valid`. Where it is false, an input was invalid, and the action is a legal fallback": True,
    }
    kept = {key: env[key] for key in ("kwargs", "wrappers", "add_timestep", "frame_stack", "frame_padding")}
    must = [duty for duty, applies in duties.items() if applies]
    return {"env": env["id"], "steps": saved.steps, **kept, "atari": atari, "caller_must": must}


def convert(module: Portable, example: list[Tensor], any_batch: bool = True) -> Any:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                tuple(example),
                input_names=module.input_names,
                output_names=module.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in example),) if any_batch else None,
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RollcastError(f"torch cannot export this policy: {error.__cause__ or error}") from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # these hold stack traces, with this machine's paths
        del node.metadata_props[:]
    return model


def _require_agreement(module: Portable, session: Any, random: np.random.Generator) -> None:
    differing = 0
    for rows in _CHECKED_BATCHES:
        inputs = module.example(rows, random)
        theirs = session.run(None, dict(zip(module.input_names, inputs, strict=True)))
        with torch.no_grad():
            ours = module(*map(torch.from_numpy, inputs))
        if not ours[-1].all():
            raise RollcastError(
                "on random inputs, the policy chose an action that is not finite, is outside the space, or "
                "is forbidden by the mask, so nothing was written. Fix its `greedy`."
            )
        close = [
            np.isclose(a, b.numpy(), 1e-3, 1e-4).reshape(rows, -1) for a, b in zip(theirs, ours, strict=True)
        ]
        differing += int((~np.concatenate(close, 1).all(1)).sum())
    if differing > 1:  # rounding may tip one near tie between two actions
        raise RollcastError(
            f"ONNX Runtime disagrees with the policy on {differing} of {sum(_CHECKED_BATCHES)} observations, "
            "so nothing was written. A policy.factory module may use an operation that does not export."
        )
