"""The learner's service: the training loop in one thread, fed by workers that the main thread talks to."""

import math
from concurrent.futures import ThreadPoolExecutor

import structlog
import torch

from rollcast_config.changes import CallbacksMaker
from rollcast_learner.algorithms.ranks import ALONE
from rollcast_learner.data_source import Describe, source_for
from rollcast_learner.loop import train
from rollcast_learner.options import LearnerOptions
from rollcast_learner.ranks.broadcaster import Broadcaster
from rollcast_learner.ranks.group import RankGroup, RankLost
from rollcast_learner.run import open_run, running
from rollcast_learner.workers.reporting import Reporter
from rollcast_learner.workers.source import RemoteSource, StoppedEarly
from rollcast_policy.devices import choose_device
from rollcast_proto.errors import DiskError, disk_trouble
from rollcast_proto.messages import Finish
from rollcast_runtime.service import Service, ServiceOptions, run_service

log = structlog.get_logger()


def serve(
    service_options: ServiceOptions,
    options: LearnerOptions,
    make_callbacks: CallbacksMaker,
    describe: Describe,
) -> int:
    """Run the learner until the run ends or is stopped, and return the exit status."""
    service_options.security.require(options.bind)
    device = choose_device(options.device)
    options.folder.require_ours()
    broadcaster = None

    def main(service: Service) -> int:
        with options.folder.lock("learner"), options.folder.undoing_if_idle("status.json"):
            return Learner(service, options, broadcaster).run(device, make_callbacks, describe)

    status = 1
    try:
        if options.place:
            broadcaster = Broadcaster(RankGroup(options.place, device, service_options.peer_timeout))
        status = run_service(service_options, main)
    except RankLost as error:  # exiting without an error message makes the supervisor restart all ranks
        log.warning("a learner has died or hangs, so all must restart", cause=str(error))
    finally:
        if broadcaster:
            broadcaster.end(status)
    return status


class Learner:
    def __init__(self, service: Service, options: LearnerOptions, broadcaster: Broadcaster | None) -> None:
        self._options = options
        self._broadcaster = broadcaster
        self._reporter = Reporter(service.registry, broadcaster.group if broadcaster else ALONE)
        self._source = RemoteSource(service, options, self._reporter, broadcaster)
        self._status: str | None = None  # the final status if the run ended now; None until it is open
        service.health.status = lambda: self._reporter.status

    def run(self, device: torch.device, make_callbacks: CallbacksMaker, describe: Describe) -> int:
        source = self._source
        try:
            with ThreadPoolExecutor(1, "training") as thread:
                training = thread.submit(self._train, device, make_callbacks, describe)
                source.serve(training)
            training.result()
        except StoppedEarly:
            pass
        except RankLost:
            raise
        except OSError as error:
            failure = DiskError(disk_trouble(error, self._options.folder.path))
            self._fail(failure)
            raise failure from None
        except Exception as error:
            self._fail(error)
            raise
        if self._status is not None:
            source.report(self._status)
            log.info(f"the run is {self._status}", steps=self._reporter.status["steps"])
        # After a signal, the workers wait for the learner to return.
        exit_status = 0 if self._status == "finished" else source.stop_status or 0
        if not exit_status:
            source.dismiss(Finish(), self._options.linger)
        return exit_status

    def _train(self, device: torch.device, make_callbacks: CallbacksMaker, describe: Describe) -> None:
        settings, folder, changes = self._options.settings, self._options.folder, self._options.changes
        source = source_for(settings, folder, self._source, describe)
        state, writer = open_run(settings, folder, source, device, changes, make_callbacks, self._broadcaster)
        self._status = "interrupted"
        config, tally = state.config, writer.tally
        counts = {"update": state.version, "steps": state.run.steps, "episodes": tally.count}
        self._reporter.begin(config, counts | {"mean_return": tally.means()[0]}, writer.saving_seconds)
        log.info("training", env=config.env.id, algo=config.algo, envs=config.env.count, device=device.type)
        with running(folder, state, source, writer):
            for row in train(state, source, writer):
                self._reporter.update(row, writer.warnings())
            if state.done:
                self._status = "finished"

    def _fail(self, error: Exception) -> None:
        """Report a failure to the workers. Late joiners are told only if the run had begun."""
        linger = 0.0 if self._status is None else self._options.linger
        self._reporter.failed_writes.inc(isinstance(error, DiskError))
        self._source.report("failed")
        if math.isinf(linger):  # the process stays up, so the error would never be printed
            log.error("the run has failed", traceback=str(error))
        self._source.dismiss(Finish(failure=str(error) or repr(error)), linger)
