"""A first look at an env: its spaces, its code's hash, and whether it can be replayed."""

import contextlib
import hashlib
import importlib.metadata
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast_env_server.build import OLD_API, Env, build_batch, build_env, simulator
from rollcast_env_server.describe import describe, mask_reader
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Report
from rollcast_proto.packing import ActionUnpacker, pack_mask, pack_masks, pack_part, pack_reward
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.usercode import load_module

PROBE_STEPS = 48
PROBE_SECONDS = 1.0
_PROBE_SEED = 2**31 - 1
_TRIAL_BATCH = 7


def inspect_env(
    config: EnvConfig, atari: AtariConfig, *, probe: bool, beat: Callable[[], None] = lambda: None
) -> Report:
    """Build an env and describe it. `beat` is called before each use of the env once it is built."""
    fault = None
    for _ in range(config.max_faults + 1):
        try:
            with contextlib.closing(build_env(config, atari)) as env:
                beat()
                spec = describe(env, first_reset(env)[1])
                unrepeatable = _find_difference(env, spec, beat) if probe else None
                code = _code_hash(config, env)
            if config.vector:
                _try_batch(config, atari, spec, beat)
        except RollcastError:
            raise
        except (Exception, SystemExit) as error:
            fault, last = f"{type(error).__name__}: {error}", traceback.format_exc()
        else:
            return Report(
                spec=spec, code=code, versions=_versions(spec), unrepeatable=unrepeatable, fault=fault
            )
        probe = False  # faults while stepping are training's to judge
    raise RollcastError(f"the env {config.id} failed as it started:\n{last}")


def _try_batch(config: EnvConfig, atari: AtariConfig, spec: EnvSpec, beat: Callable[[], None]) -> None:
    """Reset and step several envs together, since a batch of one hides many mistakes in shapes."""
    with contextlib.closing(build_batch(config, atari, _TRIAL_BATCH)) as batch:
        beat()
        everyone = np.ones(_TRIAL_BATCH, bool)
        _, info = batch.reset(everyone, dict.fromkeys(range(_TRIAL_BATCH), _PROBE_SEED - _TRIAL_BATCH))
        allowed = pack_masks(spec, batch.masks(info), everyone) if spec.masked else [1] * _TRIAL_BATCH
        random = stream(0, Purpose.PROBE)
        batch.step(
            ActionUnpacker(spec).batch(np.stack([_random_action(spec, random, own) for own in allowed]))
        )


def _random_action(spec: EnvSpec, random: np.random.Generator, allowed: Any) -> Array:
    scores = (random.random(sum(spec.choices)) + 1) * allowed
    options = np.split(scores, np.cumsum(spec.choices)[:-1]) if spec.choices else []
    return np.array([*random.standard_normal(spec.continuous), *map(np.argmax, options)], np.float32)


def first_reset(env: Env, seed: int = _PROBE_SEED) -> tuple[Any, dict[Any, Any]]:
    try:
        result: Any = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and "reset" in str(error):
            raise UsageError(f"the env's `reset` has the old Gym API: {error}. {OLD_API}") from None
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError(f"the env's `reset` does not give an info, as in the old Gym API. {OLD_API}")
    return result


def play_randomly(env: Env, spec: EnvSpec) -> Iterator[list[Array]]:
    """Seed the env and take fixed pseudo-random actions, giving all that it shows after each."""
    random, unpack, read_mask = stream(0, Purpose.PROBE), ActionUnpacker(spec), mask_reader(env)
    observation, info = first_reset(env)
    outcome = np.zeros(3)
    while True:
        yield [*(pack_part(part, observation) for part in spec.observation), outcome]
        if outcome[1:].any():
            observation, info = env.reset()
        action = _random_action(spec, random, pack_mask(spec, read_mask(info)) if spec.masked else 1)[None]
        try:
            observation, reward, terminated, truncated, info = env.step(unpack(action)[0])
        except ValueError as error:
            if "expected 5, got 4" in str(error):
                raise UsageError(
                    f"the env's `step` gives four values, as in the old Gym API. {OLD_API}"
                ) from None
            raise
        outcome = np.array([pack_reward(reward), bool(terminated), bool(truncated)])


def _find_difference(env: Env, spec: EnvSpec, beat: Callable[[], None]) -> str | None:
    def fingerprints() -> Iterator[list[int]]:
        for arrays in play_randomly(env, spec):
            beat()
            yield [zlib.crc32(array.tobytes()) for array in arrays]

    first, deadline = [], time.monotonic() + PROBE_SECONDS
    for fingerprint in fingerprints():
        first.append(fingerprint)
        if len(first) > PROBE_STEPS or (len(first) > 2 and time.monotonic() > deadline):
            break
    for step, (before, again) in enumerate(zip(first, fingerprints(), strict=False)):
        if before != again:
            what = "observation" if before[:-1] != again[:-1] else "reward or end flag"
            return f"the same seed and actions gave another {what} at step {step}"
    return None


def _code_hash(config: EnvConfig, env: Env) -> str:
    """Covers the files that the settings name, and the env's class unless a library ships it."""
    references = [config.id, *(wrapper["name"] for wrapper in config.wrappers)]
    named = [load_module(source) for source in (name.rpartition(":")[0] for name in references) if source]
    own = sys.modules.get(type(simulator(env)).__module__)
    digest = hashlib.sha256()
    for module in [*named, own]:
        file = getattr(module, "__file__", None)
        if module and file and module.__name__.split(".")[0] not in ("gymnasium", "ale_py"):
            with contextlib.suppress(OSError):
                digest.update(Path(file).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


def _versions(spec: EnvSpec) -> dict[str, str]:
    names = ["gymnasium", *{"atari": ["ale-py"], "mujoco": ["mujoco"]}.get(spec.family, [])]
    return {name: importlib.metadata.version(name) for name in names}
