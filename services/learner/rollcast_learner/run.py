"""Opening a run, from its settings or its newest checkpoint, and ending it however training ends."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import structlog
import torch

from rollcast_config.changes import STOP, Callbacks, CallbacksMaker, checked_value, read_changes
from rollcast_config.layers import FILE, Layer, merged
from rollcast_config.resolve import resolve, resume
from rollcast_config.settings import validate
from rollcast_config.timeline import Timeline
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.datasets.loading import with_room_for_data
from rollcast_learner.evidence import Evidence
from rollcast_learner.loop import Source
from rollcast_learner.memory_needs import require_memory
from rollcast_learner.ranks.broadcaster import Broadcaster
from rollcast_learner.ranks.group import RankLost
from rollcast_learner.ranks.leader import LeaderState
from rollcast_learner.storage.checkpoints import ARITHMETIC, Checkpoint, Checkpoints, RunState
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.storage.sources import Sources
from rollcast_learner.train_state import TrainState
from rollcast_learner.writer import RunWriter
from rollcast_policy.devices import describe_device, unrepeatable_kernels, work_on
from rollcast_policy.inheritance import new_run_layers
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import DiskError, NoSuchAttribute, RollcastError, UsageError, disk_trouble
from rollcast_proto.messages import CrashReport, Fault
from rollcast_proto.secrets import scrubbed
from rollcast_runtime.faults import FaultRecord, Faults
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.source_files import source_files

log = structlog.get_logger()


class EnvSource(Source):
    """A source that can also describe its env, which opening a run needs."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._faults = Faults(folder)

    @abstractmethod
    def inspect(self, config: Config, provenance: Provenance) -> None:
        """Check the env against `provenance`. For a new run, record the env's description there."""

    @abstractmethod
    def acts_on_gpu(self) -> bool: ...

    @abstractmethod
    def one_more(self) -> Horizon | None:
        """After a stop, the next horizon if it arrives soon and without faults, or else None."""

    def stand_by(self, config: Config, provenance: Provenance) -> None:
        """Called instead of `inspect` and `start` when the run trains offline."""

    def is_stopping(self) -> bool:
        return False

    def _keep_fault(self, state: TrainState, fault: Fault | CrashReport) -> None:
        """Store a fault for `rollcast reproduce`."""
        history, group = fault.history, fault.group
        assert history is not None and group is not None
        horizon = (history.end - 1) // state.config.rollout.horizon
        record = FaultRecord(
            kind="exception" if isinstance(fault, Fault) else "crash",
            traceback=scrubbed(fault.traceback),
            group=group,
            end=history.end,
            changes=state.timeline.env_changes(int(history.seeded_at.min()), horizon),
            spec=state.spec,
            **{name: getattr(history, name).tolist() for name in ("rows", "seeds", "seeded_at")},
        )
        with contextlib.suppress(OSError):  # a full disk is reported by the writes that matter
            self._faults.add(record, history.actions)


def open_run(
    settings: Settings,
    folder: RunFolder,
    source: EnvSource,
    device: torch.device,
    changes: Mapping[str, Any] | None = None,
    make_callbacks: CallbacksMaker = lambda config: None,
    broadcaster: Broadcaster | None = None,
) -> tuple[TrainState, RunWriter]:
    """Start or resume a run. `changes` are the `--change` flags. `broadcaster` reaches any other ranks."""
    checkpoint = Checkpoints(folder).newest(validate(settings).checkpoint.accept_damage)
    if checkpoint is None:
        sources = Sources(folder, settings, None)
    else:
        sources = Sources(folder, checkpoint.state.config.model_dump(), Path(checkpoint.state.origin))
        settings = sources.under_saved_names(settings)
    with sources.in_use():
        if checkpoint is None:
            run = _new_run(settings, source, device)
            _log_changes(run, changes or {})
        else:
            run = checkpoint.state
            run.config = resume(run.config, settings, run.steps)
            _log_changes(run, changes or {})
            _note_resume(run, folder, device)
            source.inspect(run.config, run.provenance)
            if not run.version and run.provenance.forget_changed(source_files.hashes()):
                checkpoint = None  # nothing has been trained yet, so edited code simply starts the run again
        state, writer = _build(run, checkpoint, folder, device, make_callbacks, broadcaster)
    if not state.done:
        sources.keep()
    return state, writer


def _build(
    run: RunState,
    checkpoint: Checkpoint | None,
    folder: RunFolder,
    device: torch.device,
    make_callbacks: CallbacksMaker,
    broadcaster: Broadcaster | None,
) -> tuple[TrainState, RunWriter]:
    """The state and the writer, restored from the checkpoint if there is one."""
    repeated = Path(run.config.repeats) if run.config.repeats else None
    run.config = run.config.model_copy(update={"repeats": None})

    assert run.provenance.spec is not None
    require_memory(run.config, run.provenance.spec, run.provenance.time_limit)
    work_on(device)
    unrepeatable_kernels.clear()
    new, checkpoints = checkpoint is None, Checkpoints(folder)
    if broadcaster is None or _is_done(run):
        state = TrainState(run, device, new, checkpoints)
    else:
        state = LeaderState(run, device, new, checkpoints, broadcaster)
    if new:
        run.provenance.data = state.data_sha256
    run.provenance.require_data(state.data_sha256, run.config.data)
    callbacks = _load_callbacks(state, make_callbacks)
    writer = RunWriter(folder, state, Evidence(folder, state, new, repeated), callbacks)
    if checkpoint is not None:
        saved = state.load(checkpoint.arrays)
        writer.resume(checkpoint.arrays)
        if not state.done:
            writer.evidence.check_restored(saved)
    if isinstance(state, LeaderState):
        state.synchronise()
    if new:
        writer.begin()
    return state, writer


@contextlib.contextmanager
def running(folder: RunFolder, state: TrainState, source: EnvSource, writer: RunWriter) -> Iterator[None]:
    """The context for training. On any exit, it saves the last complete update and writes summary.json."""
    try:
        writer.catch_up()
        source.start(state)
        yield
        writer.conclude("finished" if state.done else "interrupted")
    except KeyboardInterrupt:
        writer.conclude("interrupted")
        raise
    except RankLost:  # which counts as a crash, and so leaves no summary
        with contextlib.suppress(OSError, RollcastError):
            writer.checkpoint()
        raise
    except (OSError, RollcastError) as error:
        raise _fail(folder, writer, error) from error.__cause__
    except Exception as error:
        _fail(folder, writer, error)
        raise
    with contextlib.suppress(OSError, RollcastError):  # the run is saved, so this only costs a digest
        if writer.wants_next_digest and (horizon := source.one_more()):
            writer.digest_next_update(horizon)


def _fail(folder: RunFolder, writer: RunWriter, error: Exception) -> RollcastError:
    """Save what can be saved, and return the error to raise."""
    try:
        writer.require_folder()
    except RollcastError as moved:  # which is why a write has failed
        error = moved
    text = disk_trouble(error, folder.path) if isinstance(error, OSError) else str(error) or repr(error)
    with contextlib.suppress(OSError, RollcastError):
        if isinstance(error, NoSuchAttribute):
            writer.withdraw(error.names)
        writer.conclude("failed", text)
    kind = UsageError if isinstance(error, UsageError) else RollcastError
    return (DiskError if isinstance(error, OSError) else kind)(f"{text.rstrip()}\n{writer.what_is_kept()}")


def _new_run(settings: Settings, source: EnvSource, device: torch.device) -> RunState:
    settings = merged(new_run_layers([Layer(FILE, settings)]))
    provenance = Provenance()
    source.inspect(validate(settings), provenance)
    assert provenance.spec is not None
    # A bad config is refused before the source may wait for a replica.
    config = resolve(settings, provenance.spec, cuda=device.type == "cuda", inspected=provenance)
    if source.acts_on_gpu() != (device.type == "cuda"):
        config = resolve(settings, provenance.spec, cuda=source.acts_on_gpu(), inspected=provenance)
    provenance.spec = with_room_for_data(config, provenance.spec)
    changes = read_changes(Path(config.changes)) if config.changes else []
    for change in changes:
        if change.key != STOP:
            change.value = checked_value(config, change.key, change.value)
    return RunState(
        config=config,
        provenance=provenance,
        device=describe_device(device),
        origin=str(Path.cwd()),
        started=time.time(),
        arithmetic=ARITHMETIC,
        changes=changes,
    )


def _note_resume(run: RunState, folder: RunFolder, device: torch.device) -> None:
    """Count a recovery from a crash, and record anything about the resume that makes the run inexact."""
    if _is_done(run):
        if run.version < run.config.horizons:
            log.info("a callback has stopped this run. To continue, raise --steps", steps=run.steps)
        return
    log.info("resuming from a checkpoint", steps=run.steps)
    provenance = run.provenance
    if run.version and (lost := provenance.lost_in_rebuilding):
        provenance.note(lost)
    last = read_json(folder / "status.json") or {}
    crashed = not (folder / "summary.json").exists()
    provenance.recoveries = max(provenance.recoveries, last.get("recoveries", 0)) + crashed
    machine = describe_device(device)
    if run.arithmetic != ARITHMETIC:
        provenance.note("the run was begun by a release of Rollcast that computes other bits")
        provenance.probe = ""
    elif machine != run.device:
        provenance.note(f"the learner moved from {run.device} to {machine}")
    run.device = machine
    run.arithmetic = ARITHMETIC


def _is_done(run: RunState) -> bool:
    return run.version >= Timeline(run.config, run.changes).last_version


def _load_callbacks(state: TrainState, make_callbacks: CallbacksMaker) -> Callbacks | None:
    """Load the callbacks. They are the last user code to load, so this also checks that code's hashes."""
    run, provenance = state.run, state.run.provenance
    if state.done and not run.unanswered:
        return None
    before = source_files.hashes()
    callbacks = make_callbacks(run.config)
    if run.unanswered:  # the user may have fixed the callback that failed
        provenance.forget(source_files.hashes().keys() - before.keys())
        run.steering = {}
    if state.done:
        return callbacks
    if refusal := provenance.admit_code(source_files.hashes(), run.config.env.accept_new_code):
        raise UsageError(f"the learner cannot go on: {refusal}")
    return callbacks


def _log_changes(run: RunState, asked: Mapping[str, Any]) -> None:
    checked = {key: checked_value(run.config, key, value) for key, value in asked.items()}
    if checked and checked != run.asked_changes:
        timeline = Timeline(run.config, run.changes)
        for key, value in checked.items():
            timeline.change(run.version, key, value, "user")
        run.asked_changes = checked
