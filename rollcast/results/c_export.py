"""`rollcast export --c`: the greedy policy as C99 that allocates nothing and needs only its two files."""

import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollcast.agent import Agent
from rollcast.loading import load
from rollcast.outputs import require_replaceable, writing
from rollcast.results.export import about, convert, export_onnx
from rollcast.results.portable import Portable
from rollcast_proto.errors import RollcastError, UsageError, missing_extra
from rollcast_proto.nesting import value_at
from rollcast_proto.packing import padding_observation
from rollcast_proto.padding import label
from rollcast_proto.spaces import Array
from rollcast_runtime.files import replace_file
from rollcast_runtime.trust import trusting

EPISODES, EPISODE_STEPS = 6, 8
"""The C program and the policy must agree on this many steps of random inputs."""
COMPILE_SECONDS = 900
_MICROCONTROLLER = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_BYTES = {"float": 4, "double": 8, "bool": 1} | {
    f"{u}int{n * 8}_t": n for u in ("", "u") for n in (1, 2, 4, 8)
}
_TEMPORARY = re.compile(r"^    (\w+) (\w+)((?:\[\d+\])+);\n", re.MULTILINE)


def export(
    run: str | Path,
    *,
    onnx: str | Path | None = None,
    c: str | Path | None = None,
    at: str = "last",
    agent: str | None = None,
    trust: bool = False,
) -> str:
    """Export a greedy policy as ONNX, as C or as both, as `rollcast export` does.

    The export is checked against the policy on random inputs before it is written. Checking C needs `cc`,
    `gcc` or `clang`. If `arm-none-eabi-gcc` is installed, the flash size is measured for a Cortex-M4.

    Args:
        run: A run's folder or a policy file.
        onnx: The ONNX file to write.
        c: The folder in which to write `policy.h` and `policy.c`.
        at: Which of the run's policies to export: `"last"`, `"best"` or a number of steps.
        agent: In a multi-agent env, the agent whose policy to export. By default, each policy gets its own
            ONNX file.
        trust: Allow the run to load code that you have not named yourself.

    Returns:
        A description of what was written, and of what the calling program must do.
    """
    if not (onnx or c):
        raise UsageError("say what to write, with --onnx FILE or --c DIR, or in Python with onnx= or c=.")
    with trusting(trust):
        writers = ((export_onnx, onnx), (export_c, c))
        return "\n".join(write(Path(run), Path(out).absolute(), at, agent) for write, out in writers if out)


def export_c(run: Path, folder: Path, at: str = "last", agent: str | None = None) -> str:
    """Write policy.h and policy.c into the folder, and return a description of them."""
    own = load(run, at).of(agent)
    if own.spec.item_bounds:
        raise UsageError("--c does not support sets, graphs or text. Use --onnx, or `rollcast serve`.")
    for name in ("policy.h", "policy.c"):
        require_replaceable(folder / name, ".c")
    module = Portable(own).eval().requires_grad_(False)
    program = _Program(own, module)
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in program.files.items():
            Path(scratch, name).write_text(text, "utf-8")
        compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
        if compiler:
            _require_agreement(own, module, program, compiler, Path(scratch))
        flash = _flash(Path(scratch)) or f"about {program.weight_bytes:,} bytes of weights, and the code"
    for name, text in program.files.items():
        with writing(folder / name, ".c"):
            replace_file(folder / name, text.encode())
    checked = "It agreed with the policy." if compiler else "No C compiler was found, so it is NOT checked."
    outside = [duty for duty in about(own)["caller_must"] if not re.search("stack|`state`|`valid`", duty)]
    return "\n".join(
        [
            f"{folder / 'policy.h'}, {folder / 'policy.c'}. {checked}",
            f"flash: {flash}",
            f"RAM: about {program.state_bytes:,} bytes for each policy_state, and a few hundred of stack",
            "The caller must:",
            "  - call policy_reset as an episode starts, and policy_act with each new observation",
            "  - check what policy_act returns. If it is not 0, the action is only a legal fallback",
            *(f"  - {duty}" for duty in outside),
        ]
    )


class _Program:
    def __init__(self, agent: Agent, module: Portable) -> None:
        try:
            import jinja2
            from emx_onnx_cgen import CodegenError, ShapeInferenceError, UnsupportedOpError
            from emx_onnx_cgen.compiler import Compiler, CompilerOptions
        except ImportError:
            raise missing_extra("rollcast export --c", "c") from None
        inputs, outputs = module.ports
        model = _folded(convert(module, list(map(torch.from_numpy, inputs.values())), any_batch=False))
        for number, port in enumerate((*model.graph.input, *model.graph.output)):
            _rename(model, port.name, f"port{number}")  # or a user's key could end a comment in the C code
        try:
            options = CompilerOptions(
                model_name="network", large_weight_threshold=0, large_temp_threshold_bytes=1 << 62
            )
            network, temporaries = _without_allocation(Compiler(options).compile(model))
        except (CodegenError, ShapeInferenceError, UnsupportedOpError) as error:
            raise RollcastError(f"this policy cannot be written as C: {error}. Use --onnx.") from None

        frames = agent.config.env.frame_stack
        parts = {label("observation", part): part for part in agent.spec.observation}
        padding = padding_observation(agent.spec.observation, agent.config.env)
        self.inputs = [_field(name, own, frames if name in parts else 1) for name, own in inputs.items()]
        for field in self.inputs:
            if part := parts.get(field["port"]):
                field["least"] = part.starts
                field["most"] = [
                    start + size - 1 for start, size in zip(part.starts, part.sizes, strict=True)
                ]
                field["padding"] = (
                    None if padding is None else np.ravel(value_at(padding, part.path)).tolist()
                )
        self.outputs = [_field(name, own, 1) for name, own in outputs.items()]
        names = [field["name"] for field in (*self.inputs, *self.outputs)]
        if len(set(names)) < len(names):
            raise UsageError(f"two of the fields {', '.join(names)} would have one name in C. Rename a key.")
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        values = vars(self) | {"network": network, "temporaries": temporaries, "frames": frames}
        self.files = {
            name: templates.get_template(f"{name}.jinja").render(values) for name in ("policy.h", "policy.c")
        }
        self.checker = templates.get_template("policy_check.c.jinja").render(values)
        self.state_bytes = sum(
            _BYTES[kind] * math.prod(map(int, re.findall(r"\d+", shape))) for kind, _, shape in temporaries
        )
        self.state_bytes += sum(
            own.nbytes * (1 + (frames > 1 or name == "state")) for name, own in inputs.items()
        )
        self.weight_bytes = sum(len(own.raw_data) for own in model.graph.initializer)


def _field(port: str, example: Array, frames: int) -> dict[str, Any]:
    """A tensor as a member of a C struct, with no axis for the batch or for the frames."""
    shape = example.shape[1 + (frames > 1) :] or (1,)
    return {
        "port": port,
        "name": re.sub(r"\W", "_", port, flags=re.ASCII),
        "type": _TYPES.get(example.dtype.name, f"{example.dtype.name}_t"),
        "shape": "".join(f"[{size}]" for size in shape),
        "size": math.prod(shape),
        "is_observation": port.startswith("observation"),
    }


def _folded(model: Any) -> Any:
    """The model after constant folding, so that the constants lie in flash and not in RAM."""
    import onnxruntime  # only now, since `compiler.graph` must first turn its telemetry off

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return type(model).FromString(Path(options.optimized_model_filepath).read_bytes())


def _rename(model: Any, old: str, new: str) -> None:
    for holder in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        holder.name = new if holder.name == old else holder.name
    for names in (own for node in model.graph.node for own in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]


def _without_allocation(source: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The generated code with every symbol static, and its temporaries, which move to `policy_state`."""
    source = re.sub(
        r"/\*.*?\*/\n?|^extern const .*?;\n|^_Bool network_load.*?^}\n",
        "",
        source,
        flags=re.DOTALL | re.MULTILINE,
    )
    head, signature, body = re.split(r"^void network\((.*)\) \{\n", source, flags=re.MULTILINE)
    temporaries = _TEMPORARY.findall(body)
    body, names = _TEMPORARY.sub("", body), {name for _, name, _ in temporaries}

    def call(match: re.Match[str]) -> str:
        """Cast each argument, since before C23 an array of arrays does not convert to const implicitly."""
        arguments = (f"(void *){'scratch->' * (name in names)}{name}" for name in match[2].split(", "))
        return f"{match[1]}({', '.join(arguments)});"

    body = re.sub(r"(node\w+)\((.+)\);", call, body)
    head = re.sub(r"^const ", "static const ", head, flags=re.MULTILINE)
    return f"{head}static void network(policy_scratch *scratch, {signature}) {{\n{body}", temporaries


def _require_agreement(
    agent: Agent, module: Portable, program: _Program, compiler: str, folder: Path
) -> None:
    """Compare the C program with the policy over whole episodes, to cover frame stacks and hidden states."""
    frames, ports = agent.config.env.frame_stack, {field["port"]: field for field in program.inputs}
    given, expected, held = [], [], {"state": np.zeros((EPISODES, module.policy.state_size), np.float32)}
    random = np.random.default_rng(0)
    for _ in range(EPISODE_STEPS):
        drawn = dict(zip(ports, module.example(EPISODES, random), strict=True))
        for name, field in ports.items():
            if field["is_observation"] and frames > 1:
                drawn[name] = first = newest = drawn[name][:, -1:]
                if field["padding"] is not None:
                    first = np.resize(field["padding"], newest.shape).astype(newest.dtype)
                held[name] = np.concatenate([held.get(name, first.repeat(frames, 1))[:, 1:], newest], 1)
        with torch.no_grad():
            results = module(*(torch.from_numpy(held.get(name, drawn[name])) for name in ports))
        named = {name: own.numpy() for name, own in zip(module.output_names, results, strict=True)}
        held["state"] = named.pop("next_state", held["state"])
        given.append([own for name, own in drawn.items() if name != "state"])
        expected.append(np.hstack([own.reshape(EPISODES, -1) for own in named.values()], dtype=float))
    (folder / "inputs").write_bytes(
        b"".join(own[n].tobytes() for n in range(EPISODES) for step in given for own in step)
    )
    (folder / "check.c").write_text(program.checker, "utf-8")
    _run([compiler, "-std=c99", "-O1", "policy.c", "check.c", "-lm", "-o", "check"], folder)
    printed = np.array(_run([str(folder / "check"), str(EPISODE_STEPS)], folder).split(), float)
    ours = np.stack(expected, 1)
    scale = np.abs(ours).max((0, 1))
    differing = int((~(abs(printed.reshape(ours.shape) - ours) <= 1e-3 * scale + 1e-30).all(2)).sum())
    if differing > 1 or not ours[..., -1].all():  # rounding may tip one near tie between two actions
        raise RollcastError(
            f"the C program and the policy disagree, or give no legal action, in {differing} of "
            f"{EPISODES * EPISODE_STEPS} steps, so nothing was written. Use --onnx."
        )


def _flash(folder: Path) -> str | None:
    if not (shutil.which("arm-none-eabi-gcc") and shutil.which("arm-none-eabi-size")):
        return None
    try:
        _run(["arm-none-eabi-gcc", "-std=c99", *_MICROCONTROLLER, "-c", "policy.c", "-o", "arm.o"], folder)
    except RollcastError:  # its C library is not installed
        return None
    text, data = _run(["arm-none-eabi-size", "arm.o"], folder).splitlines()[1].split()[:2]
    return f"{int(text) + int(data):,} bytes on a Cortex-M4, and what it calls of the C library"


def _run(command: list[str], folder: Path) -> str:
    try:
        options: dict[str, Any] = {"capture_output": True, "text": True, "errors": "replace"}
        return str(subprocess.run(command, cwd=folder, timeout=COMPILE_SECONDS, check=True, **options).stdout)
    except subprocess.SubprocessError as error:
        why = str(getattr(error, "stderr", None) or error)[-2000:]
        raise RollcastError(f"{Path(command[0]).name} failed, so nothing was written:\n{why}") from None
