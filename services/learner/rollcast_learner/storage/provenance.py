"""What every worker must match for a run to stay exact, and the reasons why it is not exact."""

from collections.abc import Collection

import structlog
from pydantic import BaseModel, PrivateAttr

from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Report, Waiting
from rollcast_proto.secrets import scrubbed
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.source_files import Hashes

log = structlog.get_logger()

_CODE_FIX = "If the change is intended, resume the run with --set env.accept_new_code=true."
_REPORTED = ("spec", "generators", "time_limit", "on_gpu", "goals", "rivals", "lasting")
"""What the first env server's report defines for the run."""


class Provenance(BaseModel):
    spec: EnvSpec | None = None
    files: Hashes = {}
    data: str = ""  # the hash of the dataset's steps
    env_versions: dict[str, str] = {}
    fingerprints: list[int] = []
    generators: list[str] = []
    time_limit: int | None = None
    on_gpu: bool = False
    goals: bool = False
    rivals: bool = False
    repeatable: bool = True
    lasting: list[str] = []
    waiting: Waiting | None = None
    probe: str = ""
    inexact: list[str] = []
    recoveries: int = 0
    _in_use: set[str] = PrivateAttr(default_factory=set)  # files accepted since the learner started

    def note(self, reason: str) -> None:
        reason = scrubbed(reason)
        if reason not in self.inexact and len(self.inexact) < 20:
            self.inexact.append(reason)
            log.warning("the run is no longer exact", reason=reason)

    def admit(self, report: Report, accept_new_code: bool) -> str | None:
        """The reason to refuse the server that sent this report, or None. The first one defines the run."""
        if self.spec is None:
            self._define(report)
        if self.spec is None or report.spec.form != self.spec.form:
            return f"its env's spaces differ: it has {report.spec}, the run {self.spec}."
        changed = self.changed(report.files)
        if refusal := self.admit_code(report.files, accept_new_code, "the env's"):
            return refusal
        if changed or not self.fingerprints:
            self.fingerprints = report.fingerprints
        pairs = zip(self.fingerprints, report.fingerprints, strict=False)
        if self.repeatable and any(ours != theirs for ours, theirs in pairs):
            self.note("the env plays differently from one process to another, for the same seed and actions")
        if report.versions != self.env_versions:
            self.note(f"env servers have different libraries: {report.versions} and {self.env_versions}")
        if report.fault:
            self.note(f"an env fault while it was being inspected: {report.fault[:200]}")
        return None

    def require_data(self, sha256: str, name: str | None) -> None:
        if sha256 != self.data:
            began = f"data whose hash begins with {self.data[:12]}" if self.data else "no data"
            raise UsageError(
                f"--data {name} has the hash {sha256[:12]}, but this run began with {began}. "
                "Give it the same again, or use another --out, with --init-from to start from its weights."
            )

    @property
    def lost_in_rebuilding(self) -> str | None:
        """The reason why rebuilding an env in mid-run makes the run inexact, or None if it does not."""
        if not self.lasting:
            return None
        return f"envs were rebuilt, which lost state that outlives their seeds: {', '.join(self.lasting[:3])}"

    def changed(self, files: Hashes) -> list[str]:
        return sorted(name for name, digest in files.items() if self.files.get(name, digest) != digest)

    def forget(self, names: Collection[str]) -> None:
        self.files = {name: digest for name, digest in self.files.items() if name not in names}

    def forget_changed(self, files: Hashes) -> bool:
        """Forget the files that have changed, and return whether any had. Use this only before training."""
        if changed := self.changed(files):
            self.forget(changed)
            self.probe = ""
        return bool(changed)

    def admit_code(
        self,
        files: Hashes,
        accept_new_code: bool,
        whose: str = "the network's, the algorithm's or a callback's",
    ) -> str | None:
        """The reason to refuse a process that has loaded these files, or None."""
        changed = self.changed(files)
        if changed and (not accept_new_code or self._in_use.intersection(changed)):
            return (
                f"its copy of {whose} code in {', '.join(changed)} differs from the run's. "
                f"Give it the same files. {_CODE_FIX}"
            )
        self.add_late_code(files)
        self._in_use.update(files)
        return None

    def add_late_code(self, files: Hashes) -> None:
        """Record files that an env imported while running, when it is too late to refuse its server."""
        if changed := self.changed(files):
            self.note(f"the code in {', '.join(changed)} was changed in mid-run")
        self.files = self.files | files

    def _define(self, report: Report) -> None:
        for name in _REPORTED:
            setattr(self, name, getattr(report, name))
        self.env_versions = report.versions
        self.waiting = report.waiting
        if report.shared:
            self.note(f"the envs of a process share {', '.join(report.shared[:3])}, which stepping changes")
        self.repeatable = report.unrepeatable is None
        if report.unrepeatable:
            self.note(f"the env is not repeatable: {report.unrepeatable}")
