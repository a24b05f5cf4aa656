"""Reports an env's spaces, its code, the generators that it uses, and whether it can be replayed."""

import contextlib
import importlib.metadata
import sys
import traceback
import zlib
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import psutil

from rollcast_env_server.envs.offloading import DRAWS, FEW_ENVS, build_on_thread
from rollcast_env_server.factory.batches import FromTorch
from rollcast_env_server.factory.build import Env, build_batch, build_env, find_wrapper, layers, traits_of
from rollcast_env_server.factory.coroutines import is_async
from rollcast_env_server.factory.describe import describe, goal_layer
from rollcast_env_server.factory.generators import GENERATORS, OwnStreams, mentioned
from rollcast_env_server.factory.traits import Traits, configured_traits
from rollcast_env_server.inspection.probing import (
    PROBE_SEED,
    PROBE_STEPS,
    Probe,
    first_reset,
    require_reset_step,
    state_checksums,
)
from rollcast_env_server.inspection.rivalry import are_rivals
from rollcast_env_server.inspection.sizes import find_bounds
from rollcast_env_server.inspection.waits import OverlapTrial, could_share, users_classes, waiting_share
from rollcast_proto.config import AtariConfig, EnvConfig
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.gate import ActionGate
from rollcast_proto.gym_spaces import TRIAL_BOUND
from rollcast_proto.messages import Report, Waiting
from rollcast_proto.packing import BadValue, uniform_actions, widened
from rollcast_proto.secrets import scrubbed
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.event_loops import outside_event_loop
from rollcast_runtime.pacing import Lap, Stopwatch
from rollcast_runtime.source_files import source_files
from rollcast_runtime.variables import changed

_SHORT_PROBE_STEPS = 2
_TRIAL_BATCH = 7
_LOST_COROUTINE = (
    "Ordinary code got a coroutine from the env. A method that gives one must be an `async def`, and no "
    "ordinary wrapper may lie between an async env and an async wrapper."
)

Beat = Callable[[bool], None]
"""A heartbeat between uses of the env. Its argument says whether an env is about to be built."""


@outside_event_loop()
def inspect_env(
    config: EnvConfig,
    atari: AtariConfig,
    *,
    probe: bool,
    may_step: bool = True,
    beat: Beat = lambda building: None,
) -> Report:
    """Build an env and describe it. With `probe`, also test whether it is deterministic."""
    can_be_probed = configured_traits(config).can_be_probed
    steps = (PROBE_STEPS if probe else _SHORT_PROBE_STEPS) if may_step and can_be_probed else None
    report = _inspect(config, atari, steps, beat)
    if config.max_items or config.item_bounds or TRIAL_BOUND not in report.spec.item_bounds.values():
        return report
    if not can_be_probed:
        raise UsageError("an exclusive env is never stepped to guess its number of items. Set env.max_items.")
    beat(True)
    with contextlib.closing(build_env(config, atari, streams=OwnStreams(GENERATORS, PROBE_SEED))) as env:
        bounds = find_bounds(env, report.spec, may_step, lambda: beat(False))
    return _inspect(config.model_copy(update={"item_bounds": bounds}), atari, steps, beat)


def _inspect(config: EnvConfig, atari: AtariConfig, steps: int | None, beat: Beat) -> Report:
    """Inspect, retrying after faults. If `steps` is None the env may be hardware: no steps, no retries."""
    fault, built, plays = None, [], list[list[Lap]]()
    for _ in range(1 if steps is None else config.max_faults + 1):
        inspection = _Inspection(config, atari, beat, plays)
        try:
            report = inspection.run(steps)
        except RollcastError:
            raise
        except (Exception, SystemExit) as error:
            fault, last = f"{type(error).__name__}: {error}", traceback.format_exc()
            if isinstance(error, TypeError) and "coroutine" in str(error):
                raise UsageError(f"the env failed as it started:\n{last}{_LOST_COROUTINE}") from None
            if isinstance(error, BadValue) and inspection.steps_seen <= 1:
                raise UsageError(f"as the env {config.id} starts, {error}. {error.fix}") from None
            built.append(inspection.built)
            steps = 0  # training handles faults in `step`
        else:
            report.fault = fault and scrubbed(fault)
            return report
    hint = "\nIf a process can make it only once, set env.exclusive=true." if built[0] > built[-1] else ""
    raise RollcastError(f"the env {config.id} failed as it started:\n{last}{hint}")


def _refuse_normalisers(env: Env) -> None:
    kinds = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
    if any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers(env)):
        raise UsageError(
            "the env has a NormalizeObservation, whose statistics no policy file would hold, so "
            "the policy could not be used. Remove it, and any clipping after it: "
            "policy.normalize_obs does both."
        )


class _Inspection:
    def __init__(self, config: EnvConfig, atari: AtariConfig, beat: Beat, plays: list[list[Lap]]) -> None:
        """Each timed rollout appends its step times to `plays`, so that they survive a retry."""
        self._plays = plays
        self._stopwatch: Stopwatch | None = None
        self._config = config
        self._atari = atari
        self._beat = beat
        self._probe: Probe | None = None
        self.built = False

    @property
    def steps_seen(self) -> int:
        return len(self._probe.first) if self._probe else 0

    def run(self, steps: int | None) -> Report:
        memory = psutil.Process().memory_info().rss
        env, streams = self._build()
        with contextlib.closing(env):
            self._time_play(steps == PROBE_STEPS)
            traits, used = traits_of(env, self._config), streams.drawn_from()
            # The env may be hardware, so avoid a reset unless it is needed, as it is to detect masks.
            may_have_masks = not isinstance(env.action_space, gym.spaces.Box)
            resets = steps is not None or self._config.vector or may_have_masks
            begun = first_reset(env) if resets else (None, {})
            spec = describe(env, begun[1], self._config)
            if steps == PROBE_STEPS or not traits.can_be_probed:
                _refuse_normalisers(env)
            if steps is not None:
                spec = widened(spec, begun[0])
                self._probe = Probe(spec, self._lap)
                self._probe.play_first(env, begun, steps)
            used |= streams.drawn_from()
            memory = max(0, psutil.Process().memory_info().rss - memory)
            report = _first_report(env, spec, traits)
            if self._probe:
                report.fingerprints = [zlib.crc32(np.array(own).data) for own in self._probe.first]
                if steps == PROBE_STEPS:
                    self._try_repeating(env, self._probe, traits, report)
            report.waiting = self._describe_waiting(env, report, memory, bool(used), steps == PROBE_STEPS)
            report.rivals = traits.can_be_probed and are_rivals(env, spec, partial(self._beat, False))
        if not traits.is_pure:  # such an env would also be slow to compile for another batch
            if self._config.vector and steps is not None:
                self._try_batch(spec, steps == PROBE_STEPS)
            report.generators = sorted(used | mentioned()) if traits.can_be_probed else []
        report.files = source_files.hashes()
        return report

    def _try_repeating(self, env: Env, probe: Probe, traits: Traits, report: Report) -> None:
        self._time_play(True)
        begun = first_reset(env)
        if traits.is_pure:
            report.unrepeatable = traits.unrepeatable or probe.play_again(env, begun)
            return
        before = state_checksums(env)
        again = probe.play_again(env, begun)
        self._time_play(False)
        first_reset(env)  # the rollout and the seed were the same, so any difference outlives a reset
        report.lasting, report.shared = map(changed, before, state_checksums(env))
        beside = self._try_second_instance(env, probe)
        report.unrepeatable = again or beside

    def _describe_waiting(
        self, env: Env, report: Report, memory: int, draws: bool, probes: bool
    ) -> Waiting | None:
        """Describe an env that waits. The concurrency trial is skipped if it would get processes anyway."""
        config, spec, awaits = self._config, report.spec, is_async(layers(env))
        if (share := waiting_share(self._plays)) is None and not awaits:
            return None
        waiting = Waiting(is_async=awaits, share=share, process_bytes=memory)
        if awaits:
            waiting.hazard = None
        elif draws or report.shared:
            waiting.hazard = DRAWS if draws else f"its instances share {', '.join(report.shared[:3])}"
            return waiting
        suits_processes = not (awaits or spec.agents or spec.item_bounds or config.count > FEW_ENVS)
        if not probes or suits_processes or 1 in (config.count, config.concurrency) or config.vector:
            return waiting
        assert self._probe is not None
        build = partial(build_on_thread, config, self._atari, spec.masked)
        trial = OverlapTrial(
            (lambda: self._build()[0]) if awaits else build,
            self._probe,
            config.step_timeout,
            partial(self._beat, False),
        )
        # Tasks may well share a client, and an error may only show that their service has no room for more.
        trial.run([] if awaits else users_classes(env), config.count)
        waiting.could_share = not awaits and could_share(users_classes(env))
        waiting.hazard = None
        if trial.difference and not report.unrepeatable:
            waiting.hazard = f"beside other instances, one gave {trial.difference}"
        elif trial.changed:
            waiting.hazard = f"its instances share {', '.join(trial.changed[:3])}"
        elif trial.error and not awaits:
            waiting.hazard = scrubbed(f"on a thread it raised {trial.error}")
        return waiting

    def _time_play(self, timed: bool) -> None:
        """Start or stop timing. Call this before a rollout's reset."""
        self._stopwatch = Stopwatch() if timed else None
        self._plays += [[]] if timed else []

    def _lap(self) -> None:
        if self._stopwatch is not None:
            self._plays[-1].append(self._stopwatch.lap())
        self._beat(False)

    def _build(self) -> tuple[Env, OwnStreams]:
        self._beat(True)
        streams = OwnStreams(self._config.generators or GENERATORS, PROBE_SEED)
        env = build_env(self._config, self._atari, streams=streams)
        self._beat(False)
        self.built = True
        return env, streams

    def _try_second_instance(self, env: Env, probe: Probe) -> str | None:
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
            begun = batch.reset(everyone, dict.fromkeys(range(_TRIAL_BATCH), PROBE_SEED - _TRIAL_BATCH))
            masks = np.ones((_TRIAL_BATCH, sum(spec.choices)), bool)
            if spec.masked:
                batch.read_masks(masks, spec, *begun, everyone)
            actions = uniform_actions(spec, stream(0, Purpose.PROBE), _TRIAL_BATCH, masks)
            batch.step(ActionGate(spec).batch(actions, None))
            if probe and not batch.declares_mode and not spec.masked:
                require_reset_step(batch, spec, lambda: self._beat(False))


def _first_report(env: Env, spec: EnvSpec, traits: Traits) -> Report:
    module = type(traits.simulator).__module__
    source_files.claim(sys.modules.get(module))
    tensors = find_wrapper(env, FromTorch)
    return Report(
        spec=spec,
        on_gpu=tensors is not None and getattr(tensors.device, "type", None) == "cuda",
        versions=_library_versions(spec, traits),
        goals=spec.goal_parts is not None and goal_layer(env) is not None,
        time_limit=traits.time_limit,
        unrepeatable=None if traits.can_be_probed else traits.unrepeatable,
    )


def _library_versions(spec: EnvSpec, traits: Traits) -> dict[str, str]:
    """The versions of the libraries that this env is built on, ignoring any others that are loaded."""
    modules = [kind.__module__ for kind in type(traits.simulator).__mro__]
    uses_mujoco = any(own.startswith(("gymnasium.envs.mujoco", "envpool.mujoco")) for own in modules)
    names = ["gymnasium", *(["ale-py"] if spec.family == "atari" else ["mujoco"] * uses_mujoco)]
    names += ["pettingzoo"] if spec.agents else []
    packages = {module.partition(".")[0] for module in modules}
    names += sorted(packages & {"mpe2", "envpool", "gymnax", "brax"})
    names += traits.libraries
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # EnvPool brings its own MuJoCo
            versions[name] = importlib.metadata.version(name)
    return versions
