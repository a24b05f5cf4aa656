"""`rollcast check`: test an env with random actions before any training."""

import contextlib
import itertools
import re
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from rollcast_config.built_in import BUILT_IN
from rollcast_config.resolve import resolve, with_exclusive_size
from rollcast_config.roles import roles
from rollcast_config.settings import validate
from rollcast_env_server.envs.base import HEALTHY_STEPS
from rollcast_env_server.envs.infos import InfoTracker
from rollcast_env_server.envs.offloading import IN_TURN, how_envs_overlap
from rollcast_env_server.factory.build import Env, build_env, time_limit, traits_of
from rollcast_env_server.factory.lookup import takes
from rollcast_env_server.factory.traits import configured_traits
from rollcast_env_server.inspection.probing import play_randomly
from rollcast_env_server.inspection.report import inspect_env
from rollcast_learner.memory_needs import require_memory
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import RollcastError, printable
from rollcast_proto.messages import Report
from rollcast_proto.packing import BadValue
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.guarding import EnvLost, guarded
from rollcast_runtime.pacing import busy_share, pacing_advice

_PLAY_SECONDS = 1.5
_PLAY_GRACE_SECONDS = 10.0
_PLAY_STEPS = 20_000
_LONG_EPISODE = 1000

_REPEATABLE_FIX = (
    "Call super().reset(seed=seed), draw only from self.np_random, and keep no state across a seeded reset "
    "(NormalizeReward does; Rollcast normalises by itself). "
    "It will train as it is, but not to the same weights twice."
)


@dataclass
class Findings:
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # these would fail a run
    warnings: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 1 if self.problems else 0

    def __str__(self) -> str:
        lines = [f"{name:<14}{fact}" for name, fact in self.facts.items()]
        remarks = [f"problem: {text}" for text in self.problems]
        remarks += [f"warning: {text}" for text in self.warnings]
        return printable("\n".join([*lines, "", *(remarks or ["no problems found"])]))


def check_guarded(settings: Settings) -> Findings:
    """`check_env` in a child process, since the env may hang, or end its process."""
    received: list[Findings] = []
    rollout_seconds = validate(settings).env.step_timeout + _PLAY_GRACE_SECONDS
    with contextlib.suppress(EnvLost):
        received.extend(guarded("check", partial(_send_findings, settings), rollout_seconds))
    if not received:
        raise RollcastError("the env hung, or ended its process, as it started. Its output is above.")
    if len(received) == 1:
        received[0].warnings.append(
            "the env hung, or ended its process, after its first steps. A run survives that up to "
            "env.max_faults times in a row, but loses episodes and is not exact."
        )
    return received[-1]


def _send_findings(settings: Settings, send: Callable[[Findings], None]) -> None:
    send(check_env(settings, before_rollout=send))


def check_env(settings: Settings, before_rollout: Callable[[Findings], None] = lambda _: None) -> Findings:
    settings = with_exclusive_size(settings)
    asked = validate(settings)
    report = inspect_env(asked.env, asked.atari, probe=True)
    spec = report.spec
    config = resolve(settings, spec, cuda=False, inspected=report)
    require_memory(config, spec, report.time_limit)
    findings = Findings()
    findings.facts = {
        "env": config.env.id,
        **_spaces(config, spec),
        "preset": f"{config.algo}, {config.env.count} envs × {config.rollout.horizon} steps per horizon",
    }
    if not configured_traits(config.env).can_be_probed:
        findings.facts["played"] = "no, since env.exclusive is set"
        before_rollout(findings)
    else:
        with contextlib.closing(build_env(config.env, config.atari)) as env:
            before_rollout(findings)
            seconds = _roll_out(env, config, spec, findings)
            _report_waiting(config, report, seconds, findings)
            is_single = not (spec.agents or config.env.vector)
            if is_single and not takes(type(traits_of(env).simulator).reset, "options"):
                findings.warnings.append(
                    "the env's `reset` takes no `options`. Rollcast passes none, but other tools do: "
                    "write `def reset(self, *, seed=None, options=None)`."
                )
        _report_repeatability(report, findings)
    if config.policy.own_code or config.algo not in BUILT_IN:
        _check_network(config, spec, findings)
    return findings


def _spaces(config: Config, spec: EnvSpec) -> dict[str, str]:
    if not spec.agents:
        actions = "; ".join(map(str, spec.action)) + (", masked" if spec.masked else "")
        return {"observations": "; ".join(map(str, spec.observation)), "actions": actions}
    facts = {"agents": f"{len(spec.agents)}, who act {'in turn' if spec.turns else 'together'}"}
    for role in roles(config, spec):
        facts[f"{role.name} "] = f"the policy of {', '.join(seat.name for seat in role.seats)}: {role.spec}"
    return facts


def _roll_out(env: Env, config: Config, spec: EnvSpec, findings: Findings) -> list[float]:
    """Roll out random actions, and add to `findings`. Returns the duration of each step."""
    steps, episodes, seconds = 0, 0, []
    tracker, complaint = InfoTracker(config.env.info_keys), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with contextlib.suppress(AssertionError):  # Gymnasium's checker refuses some envs that train well
                list(itertools.islice(play_randomly(env if spec.agents else PassiveEnvChecker(env), spec), 3))
            deadline = time.monotonic() + _PLAY_SECONDS
            for step in itertools.islice(play_randomly(env, spec), _PLAY_STEPS):
                if not (step.terminated or all(np.isfinite(array).all() for array in step.observation)):
                    raise BadValue("an observation or a reward holds a NaN or an infinity")
                if steps and not episodes:  # the first episode's infos, without that of its reset
                    tracker.add(step.info)
                    complaint = tracker.complaint() if step.is_last else None
                seconds += [step.seconds] if steps else []
                steps, episodes = steps + 1, episodes + step.is_last
                if time.monotonic() > deadline:
                    break
        except RollcastError:
            raise
        except Exception as error:
            if isinstance(error, BadValue):
                text = f"at step {steps}, {error}. {error.fix}"
            else:
                text = f"the env raised at step {steps}. Fix this:\n{traceback.format_exc()}"
            if episodes or steps > HEALTHY_STEPS:  # as in a run, only faults in a row are fatal
                findings.warnings.append(f"a run survives a rare fault, but is then not exact: {text}")
            else:
                findings.problems.append(text)
    texts = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
    findings.warnings += [f"Gymnasium says: {text}" for text in dict.fromkeys(texts)]
    if sum(seconds):
        findings.facts["speed"] = f"{len(seconds) / sum(seconds):,.0f} steps/s, one env on one core"
    findings.warnings += filter(None, [complaint])
    if episodes or time_limit(env) or findings.problems or spec.family == "atari":
        return seconds
    if steps < _LONG_EPISODE:
        findings.facts["episodes"] = f"unknown: the env is slow, so there was time for only {steps} steps"
    else:
        findings.warnings.append(
            f"no episode ended in {steps} random steps, and there is no time limit. Scores and recovery "
            "need episodes that end: set env.max_episode_steps."
        )
    return seconds


def _report_waiting(config: Config, report: Report, seconds: list[float], findings: Findings) -> None:
    if (waiting := report.waiting) is None or not seconds:
        return
    count, rollout = config.env.count, config.rollout
    way, why = how_envs_overlap(config, report.spec, waiting, count)
    waits = f"for {waiting.share:.0%} of a step, which takes" if waiting.share else "hardly; a step takes"
    findings.facts["waits"] = (
        f"{waits} {np.mean(seconds) * 1000:,.1f} ms, and at most {max(seconds) * 1000:,.1f} ms"
    )
    findings.facts["overlap"] = f"no, since {why}" if way == IN_TURN else f"yes, {way}"
    if way == IN_TURN:
        findings.facts["overlap"] += f". Up to {config.groups} env servers would each step one at a time"
    elif waiting.share and not config.env.vector:
        horizons = np.random.default_rng(0).choice(seconds, (1024, min(rollout.horizon, 4096))).sum(1)
        findings.facts["pace"] = (
            f"{count} envs would be about {busy_share(horizons, count, rollout.lag):.0%} busy at lag "
            f"{rollout.lag}; {pacing_advice(horizons, count, rollout.lag)}"
        )


def _report_repeatability(report: Report, findings: Findings) -> None:
    findings.facts["repeatable"] = "unknown" if report.fault else "no" if report.unrepeatable else "yes"
    if report.unrepeatable:
        findings.warnings.append(f"the env is not repeatable: {report.unrepeatable}. {_REPEATABLE_FIX}")
    elif (report.lasting or report.shared) and not report.fault:
        findings.facts["repeatable"] = "yes, as far as a short probe shows"
        when = (
            "from its start, since envs share that"
            if report.shared
            else "once an env is rebuilt, as on resume"
        )
        findings.warnings.append(
            f"state in the env outlives a seeded reset: {', '.join(report.shared + report.lasting)}. "
            f"So a run is not exact {when}. "
            "Clear it when `reset` gets a seed, and drive a curriculum from a callback."
        )
    if report.generators:
        findings.facts["generators"] = f"{', '.join(report.generators)}: each env gets a stream of its own"
    if report.fault and not findings.problems:
        findings.problems.append(
            f"the env failed once, and then not again: {report.fault}. "
            "Look for a rare state, or for unseeded randomness."
        )


def _check_network(config: Config, spec: EnvSpec, findings: Findings) -> None:
    import torch

    from rollcast_learner.storage.checkpoints import RunState
    from rollcast_learner.storage.provenance import Provenance
    from rollcast_learner.train_state import TrainState

    try:
        run = RunState(config=config, provenance=Provenance(spec=spec))
        policy = TrainState(run, torch.device("cpu"), new=False).policy
        size = sum(tensor.numel() for tensor in policy.parameters())
        findings.facts["policy"] = f"{config.network_code}, {size:,} parameters in all"
    except RollcastError as error:
        findings.problems.append(str(error))
