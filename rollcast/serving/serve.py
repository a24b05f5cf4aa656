"""`rollcast serve`: from its options to a running server."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import structlog

from rollcast.flags import Algo, ConfigFile, Flag, parse_duration, with_groups
from rollcast.launch.signals import caught_signals
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError, missing_extra
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.address import Address
from rollcast_runtime.event_loops import outside_event_loop
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.processes import Child
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions
from rollcast_runtime.trust import trusting
from rollcast_runtime.usercode import all_given

LEARNER_PATIENCE = 60.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ServeOptions:
    policy: Annotated[str | Path | None, Flag("A run's folder, or a policy file.", "POLICY", name="POLICY")]
    _: KW_ONLY
    http: Annotated[str, Flag("Where to listen.", "HOST:PORT")] = "127.0.0.1:8000"
    at: Annotated[str, Flag("Which of a run's policies to serve.", "best|last|STEPS")] = "last"
    token: Annotated[Path | None, Flag("A file with the bearer token that callers must give.", "FILE")] = None
    insecure: Annotated[bool, Flag("Accept other hosts' requests without a token.")] = False
    watch: Annotated[bool, Flag("Reload the policy whenever its file changes.")] = False
    sample: Annotated[bool, Flag("Sample actions instead of acting greedily.")] = False
    log: Annotated[Path | None, Flag("Log decisions and rewards here, as a dataset.", "DIR")] = None
    learn: Annotated[Path | None, Flag("Train online in this run's folder.", "RUN")] = None
    algo: Algo = None
    config: ConfigFile = None
    reward_wait: Annotated[str, Flag("How long a decision waits for its reward.", "TIME")] = "10m"
    default_reward: Annotated[float, Flag("The reward of a decision that gets none.", "NUMBER")] = 0.0
    session_timeout: Annotated[str, Flag("How long an idle session is kept.", "TIME")] = "6h"
    max_sessions: Annotated[int, Flag("The most sessions to keep at once.", "N", min=1)] = 100_000


@with_groups
def serve(options: ServeOptions, *, trust: bool = False) -> None:
    """Serve a policy over HTTP, as `rollcast serve` does.

    Call this on the main thread. It returns after Ctrl-C or SIGTERM.

    Args:
        at: Which of the run's policies to serve: `"last"`, `"best"` or a number of steps.
        learn: A run folder in which to train online. It implies `sample`, `watch` and a log in that folder.
        algo: With `learn`, the algorithm.
        config: With `learn`, the training settings, as a nested dictionary or a file.
        max_sessions: The most sessions to keep. Beyond that, the one that has been idle longest expires.
        trust: Allow the run to load code that you have not named yourself.
    """
    if not structlog.is_configured():
        configure_logging("serve", "text")
    with trusting(trust), outside_event_loop():
        run_server(options, {}, ServiceOptions(), trust)


def run_server(options: ServeOptions, assigned: Settings, service: ServiceOptions, trust: bool) -> int:
    """Run the server, and return the exit status. `assigned` holds the `--set` flags."""
    try:
        from rollcast.serving.server import Server, listening, run_loop
    except ModuleNotFoundError:
        raise missing_extra("rollcast serve", "serve") from None
    import torch

    from rollcast.loading import find_policy
    from rollcast.serving.policies import Policies
    from rollcast_learner.datasets.decision_log import DecisionLog

    torch.set_num_threads(1)
    address, token = Address.parse(options.http, "--http"), _read_token(options.token)
    _check_options(options, assigned, address)
    waits = parse_duration(options.reward_wait), parse_duration(options.session_timeout)
    run = options.learn and RunFolder(Path(options.learn)).pinned()
    place, sample = run / "log" if run else options.log, options.sample or bool(run)
    file = run.last_policy if run and run.checkpoints() else find_policy(str(options.policy), options.at)

    def read(file: Path, before: Policies | None) -> Policies:
        # A learner writes several policies a second, and compiling each would hold up the callers.
        return Policies.read(file, sample, bool(place), not run, before)

    with contextlib.ExitStack() as stack:
        policies, decisions, learner = read(file, None), None, None
        listener = stack.enter_context(listening(address))
        if place and "" not in policies.by_name:
            raise UsageError("an env with several policies cannot be logged. Leave out --log and --learn.")
        if run:
            run.require_ours()
            _require_same_spaces(options, policies.whole.spec)
        if place:
            stack.enter_context(RunFolder(Path(place)).lock("server"))
            decisions = DecisionLog(Path(place), policies.of(None).spec, *waits, options.default_reward)
            stack.callback(decisions.close)
        signals = stack.enter_context(caught_signals())
        if run:
            learner = _start_learner(options, assigned, run, service, trust, stack, signals)
            if not signals:
                policies = read(file := run.last_policy, None)
        watches, limits = options.watch or bool(run), (options.max_sessions, waits[1])
        server = Server(listener, file, read, watches, sample, token, decisions, learner, *limits)
        run_loop(server, policies, signals)
    return 128 + signals[0]


def _start_learner(
    options: ServeOptions,
    assigned: Settings,
    run: RunFolder,
    service: ServiceOptions,
    trust: bool,
    stack: contextlib.ExitStack,
    signals: list[int],
) -> Child:
    """Start the learner and wait until it has opened its run, so that a bad setting ends the command."""
    from rollcast.loading import find_policy
    from rollcast.serving.learning import learn, live_settings

    config: Any = options.config if isinstance(options.config, Mapping | None) else Path(options.config)
    settings = live_settings(options.algo, config, assigned)
    if not run.checkpoints():
        settings["init_from"] = str(find_policy(str(options.policy), options.at).absolute())
    learner = Child("learner", partial(learn, settings, run, service, trust), given=all_given())
    stack.callback(learner.close, LEARNER_PATIENCE)
    stack.callback(learner.stop)
    while not signals:
        with contextlib.suppress(EOFError, ConnectionError):
            if learner.has_spoken(_POLL_SECONDS):
                learner.connection.recv()
                break
        learner.poll(_POLL_SECONDS)
        learner.keep_alive()
    return learner


def _require_same_spaces(options: ServeOptions, live: EnvSpec) -> None:
    """A resumed run uses its own weights, so POLICY may be gone, but it must not have other spaces."""
    from rollcast.loading import load

    if Path(str(options.policy)).exists():
        given = load(str(options.policy), options.at).spec
        if (given.observation, given.action) != (live.observation, live.action):
            raise UsageError(
                f"{options.learn} has {live}, but {options.policy} has {given}. Give --learn a new folder."
            )


def _read_token(file: Path | None) -> str | None:
    try:
        token = file and Path(file).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read the token in {file}: {error}.") from None
    if file and not (token and token.isascii() and token.isprintable()):
        raise UsageError(f"{file} must hold one line of ASCII text, such as `openssl rand -hex 32` gives.")
    return token or None


def _check_options(options: ServeOptions, assigned: Settings, address: Address) -> None:
    if not (address.loopback or options.token or options.insecure):
        raise UsageError(
            f"other hosts could reach {address}, and ask for actions or send rewards. Give --token FILE, "
            "or on a network that you trust --insecure."
        )
    if not options.learn and (options.algo or options.config or assigned):
        raise UsageError("--algo, --config and --set are for --learn. Add that, or leave them out.")
    if options.learn and options.log:
        raise UsageError("--learn keeps its log in RUN/log, so leave out --log.")
    if not math.isfinite(options.default_reward):
        raise UsageError("--default-reward must be a finite number.")
