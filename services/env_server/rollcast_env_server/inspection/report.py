"""A first look at an env: its spaces, its code, the generators that it uses, and whether it can be
replayed."""

import contextlib
import importlib.metadata
import sys
import traceback
import zlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_env_server.factory.batches import FromTorch
from rollcast_env_server.factory.build import (
    Env,
    build_batch,
    build_env,
    find_wrapper,
    layers,
    simulator,
    time_limit,
)
from rollcast_env_server.factory.describe import describe, goal_layer
from rollcast_env_server.factory.generators import GENERATORS, OwnStreams, mentioned
from rollcast_env_server.factory.jax_envs import JaxEnvs
from rollcast_env_server.inspection.probing import (
    PROBE_SEED,
    PROBE_STEPS,
    Probe,
    first_reset,
    kept_state,
    random_action,
    require_reset_step,
)
from rollcast_env_server.inspection.sizes import find_bounds
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import LateMask, RollcastError, UsageError
from rollcast_proto.games import MASK
from rollcast_proto.gate import ActionGate
from rollcast_proto.gym_spaces import TRIAL_BOUND
from rollcast_proto.messages import Report
from rollcast_proto.packing import BadValue, pack_masks, widened
from rollcast_proto.secrets import scrubbed
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.event_loops import outside_event_loop
from rollcast_runtime.source_files import source_files
from rollcast_runtime.variables import changed

_GLANCE_STEPS = 2
_TRIAL_BATCH = 7

Beat = Callable[[bool], None]
"""Called between uses of the env, with whether the next is to build one."""


@outside_event_loop()
def inspect_env(
    config: EnvConfig,
    atari: AtariConfig,
    *,
    probe: bool,
    may_step: bool = True,
    beat: Beat = lambda building: None,
) -> Report:
    """Build an env and describe it. With `probe`, also see whether it repeats."""
    report = _inspect(config, atari, probe, may_step, beat)
    if config.max_items or config.item_bounds or TRIAL_BOUND not in report.spec.item_bounds.values():
        return report
    if config.exclusive:
        raise UsageError("an exclusive env is not played to see how many items it shows. Set env.max_items.")
    beat(True)
    with contextlib.closing(build_env(config, atari, streams=OwnStreams(GENERATORS, PROBE_SEED))) as env:
        bounds = find_bounds(env, report.spec, may_step, lambda: beat(False))
    return _inspect(config.model_copy(update={"item_bounds": bounds}), atari, probe, may_step, beat)


def _inspect(config: EnvConfig, atari: AtariConfig, probe: bool, may_step: bool, beat: Beat) -> Report:
    if config.exclusive or not may_step:
        return _Inspection(config, atari, beat).look()
    fault, steps = None, PROBE_STEPS if probe else _GLANCE_STEPS
    built = []
    for _ in range(config.max_faults + 1):
        inspection = _Inspection(config, atari, beat)
        try:
            report = inspection.run(steps)
        except RollcastError:
            raise
        except (Exception, SystemExit) as error:
            fault, last = f"{type(error).__name__}: {error}", traceback.format_exc()
            if isinstance(error, BadValue) and inspection.steps_seen <= 1:
                raise UsageError(f"as the env {config.id} starts, {error}. {error.fix}") from None
            built.append(inspection.built)
            steps = 0  # faults while stepping are training's to judge
        else:
            report.fault = fault and scrubbed(fault)
            return report
    hint = "\nIf a process can make it only once, set env.exclusive=true." if built[0] > built[-1] else ""
    raise RollcastError(f"the env {config.id} failed as it started:\n{last}{hint}")


class _Vetted(gym.Wrapper[Any, Any, Any, Any]):
    """Refuses, for a new run, an env that would train without a fault and to no use."""

    def __init__(self, env: Env, spec: EnvSpec) -> None:
        super().__init__(env)
        self._lacks_masks = any(view.choices for view in spec.views) and not any(
            view.masked for view in spec.views
        )
        kinds = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
        if any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers(env)):
            raise UsageError(
                "the env has a NormalizeObservation, whose statistics no policy file would hold, so "
                "the policy could not be used. Remove it, and any clipping after it: "
                "policy.normalize_obs does both."
            )

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._lacks_masks and isinstance(info := result[-1], dict) and MASK in info:
            raise LateMask
        return result


class _Inspection:
    def __init__(self, config: EnvConfig, atari: AtariConfig, beat: Beat) -> None:
        self._config = config
        self._atari = atari
        self._beat = beat
        self._probe: Probe | None = None
        self.built = False

    @property
    def steps_seen(self) -> int:
        return len(self._probe.first) if self._probe else 0

    def look(self) -> Report:
        """Take no step, since the env may be a machine, and reset it only for what that alone can show."""
        try:
            env, streams = self._build()
            with contextlib.closing(env):
                may_mask = not isinstance(env.action_space, gym.spaces.Box)
                spec = describe(
                    env, first_reset(env)[1] if may_mask or self._config.vector else {}, self._config
                )
                report = _first_report(_Vetted(env, spec).env if self._config.exclusive else env, spec)
        except RollcastError:
            raise
        except (Exception, SystemExit):
            raise RollcastError(
                f"the env {self._config.id} failed as it started:\n{traceback.format_exc()}"
            ) from None
        report.unrepeatable = "env.exclusive is set" if self._config.exclusive else None
        report.generators = [] if self._config.exclusive else sorted(streams.drawn_from() | mentioned())
        report.files = source_files.hashes()
        return report

    def run(self, steps: int) -> Report:
        env, streams = self._build()
        with contextlib.closing(env):
            used = streams.drawn_from()
            begun = first_reset(env)
            spec = widened(describe(env, begun[1], self._config), begun[0])
            self._probe = probe = Probe(spec, lambda: self._beat(False))
            probe.play_first(_Vetted(env, spec) if steps == PROBE_STEPS else env, begun, steps)
            used |= streams.drawn_from()
            report = _first_report(env, spec)
            report.fingerprints = [zlib.crc32(np.array(own).data) for own in probe.first]
            if isinstance(pure := layers(env)[-1], JaxEnvs):  # it shares nothing, and is slow to compile
                if steps == PROBE_STEPS:
                    report.unrepeatable = pure.unrepeatable or probe.play_again(env, first_reset(env))
                report.files = source_files.hashes()
                return report
            if steps == PROBE_STEPS:
                begun = first_reset(env)
                before = kept_state(env)
                report.unrepeatable = probe.play_again(env, begun)
                first_reset(env)  # after the same play and the same seed, whatever differs has added up
                report.lasting, report.shared = map(changed, before, kept_state(env))
                difference = self._try_two(env, probe)
                report.unrepeatable = report.unrepeatable or difference
        if self._config.vector:
            self._try_batch(spec, steps == PROBE_STEPS)
        report.generators = sorted(used | mentioned())
        report.files = source_files.hashes()
        return report

    def _build(self) -> tuple[Env, OwnStreams]:
        self._beat(True)
        streams = OwnStreams(self._config.generators or GENERATORS, PROBE_SEED)
        env = build_env(self._config, self._atari, streams=streams)
        self._beat(False)
        self.built = True
        return env, streams

    def _try_two(self, env: Env, probe: Probe) -> str | None:
        config = self._config
        if config.count == 1 or not source_files.by_module:  # Gymnasium's own envs share nothing
            return None
        try:
            other, _ = self._build()
        except RollcastError:
            raise
        except (Exception, SystemExit) as error:
            if config.group_size == 1 or config.vector:  # each may be meant to have a server to itself
                return None
            raise UsageError(
                f"a second {config.id} cannot be made while the first is open "
                f"({type(error).__name__}: {error}), but a server holds several envs. "
                "Give each its own port, file or device, or set env.count=1. "
                "If a process can make only one, set env.exclusive=true."
            ) from None
        with contextlib.closing(other):
            return probe.play_beside(env, other)

    def _try_batch(self, spec: EnvSpec, probe: bool) -> None:
        """Reset and step several envs together, since a batch of one hides many mistakes in shapes."""
        self._beat(True)
        streams = OwnStreams(GENERATORS, PROBE_SEED)
        with contextlib.closing(build_batch(self._config, self._atari, _TRIAL_BATCH, streams)) as batch:
            self._beat(False)
            everyone = np.ones(_TRIAL_BATCH, bool)
            _, info = batch.reset(everyone, dict.fromkeys(range(_TRIAL_BATCH), PROBE_SEED - _TRIAL_BATCH))
            allowed = pack_masks(spec, batch.masks(info), everyone) if spec.masked else [1] * _TRIAL_BATCH
            random = stream(0, Purpose.PROBE)
            batch.step(
                ActionGate(spec).batch(np.stack([random_action(spec, random, own) for own in allowed]), None)
            )
            if probe and not batch.declares_mode and not spec.masked:
                require_reset_step(batch, spec, lambda: self._beat(False))


def _first_report(env: Env, spec: EnvSpec) -> Report:
    module = type(simulator(env)).__module__
    source_files.claim(sys.modules.get(module))
    tensors = find_wrapper(env, FromTorch)
    return Report(
        spec=spec,
        on_gpu=tensors is not None and getattr(tensors.device, "type", None) == "cuda",
        versions=_library_versions(spec, env),
        goals=spec.goal_parts is not None and goal_layer(env) is not None,
        cooperative="hanabi" in module,
        time_limit=time_limit(env),
        step_seconds=getattr(simulator(env), "dt", None) if spec.family == "mujoco" else None,
    )


def _library_versions(spec: EnvSpec, env: Env) -> dict[str, str]:
    """Of those that this env is made of. What else the process has loaded is of no concern."""
    names = ["gymnasium", *{"atari": ["ale-py"], "mujoco": ["mujoco"]}.get(spec.family, [])]
    names += ["pettingzoo"] if spec.agents else []
    packages = {kind.__module__.partition(".")[0] for kind in type(simulator(env)).__mro__}
    names += sorted(packages & {"mpe2", "envpool", "gymnax", "brax"})
    names += ["jax"] if isinstance(layers(env)[-1], JaxEnvs) else []
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # EnvPool brings its own MuJoCo
            versions[name] = importlib.metadata.version(name)
    return versions
