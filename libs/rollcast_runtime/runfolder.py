"""The layout of a run folder, and its locks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rollcast_proto.errors import UsageError
from rollcast_runtime.files import read_json, replace_file

FORMAT = 4
"""The version of configs, checkpoints and policy files. Every later release must open every earlier one."""

DIGESTS = "digests.csv"
FORK = "fork.json"

_RESULTS = (
    "config.toml", "progress.csv", "monitor.csv", "summary.json", "eval.csv", "traces.jsonl", "changes.jsonl",
    DIGESTS, FORK, "policies/last.safetensors", "policies/best.safetensors", "policies/step-*.safetensors",
    "videos/step-*.mp4",
)  # fmt: skip
_LIVE_FILES = {"status.json": {"pid", "waiting_for", "env_servers"}, "services.json": {"role", "pid", "http"}}
"""Files that are written before the first checkpoint, and the keys that identify them as Rollcast's."""


def require_format(version: int, path: Path | str) -> None:
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this Rollcast reads up to {FORMAT}. Upgrade it.")


def _has_keys(path: Path, keys: set[str]) -> bool:
    value = read_json(path)
    entry = value[0] if isinstance(value, list) and value else value
    return isinstance(entry, dict) and keys <= entry.keys()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def pinned(self) -> "RunFolder":
        """The same folder with an absolute path, in case the user's code changes the working directory."""
        return RunFolder(self.path.absolute())

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def last_policy(self) -> Path:
        return self.path / "policies" / "last.safetensors"

    @property
    def best_policy(self) -> Path:
        return self.path / "policies" / "best.safetensors"

    def policy_at(self, steps: int) -> Path:
        return self.path / "policies" / f"step-{steps:012d}.safetensors"

    def video_at(self, steps: int) -> Path:
        return self.path / "videos" / f"step-{steps:012d}.mp4"

    def policy_steps(self) -> list[int]:
        """The steps at which policies were saved for evaluation."""
        files = self.path.glob(f"policies/step-{'[0-9]' * 12}.safetensors")
        return sorted(int(file.stem.removeprefix("step-")) for file in files)

    def is_finished(self) -> bool:
        return bool((read_json(self / "summary.json") or {}).get("status") == "finished")

    def checkpoints(self) -> list[Path]:
        """The checkpoints, oldest first. Anything else in their folder belongs to the user."""
        return sorted(path for path in self.path.glob(f"checkpoints/step-{'[0-9]' * 12}") if path.is_dir())

    def origin(self) -> Path | None:
        """The folder that the run was started in, where its relative names resolve."""
        for path in self.checkpoints()[-1:]:
            return Path((read_json(path / "state.json") or {}).get("state", {}).get("origin", "."))
        return None

    def require_ours(self) -> None:
        """Refuse a folder in which a new run would overwrite something."""
        if self.checkpoints():
            return
        prepared = (FORK, DIGESTS, "changes.jsonl") if _has_keys(self / FORK, {"parent", "at"}) else ()
        taken = [
            path.relative_to(self.path).as_posix()
            for name in _RESULTS
            if name not in prepared
            for path in self.path.glob(name)
        ]
        taken += [
            name
            for name, keys in _LIVE_FILES.items()
            if (self / name).exists() and not _has_keys(self / name, keys)
        ]
        if taken:
            raise UsageError(
                f"{self.path} has no checkpoint to resume, and a new run would overwrite its {taken[0]}. "
                "Choose another --out."
            )

    @contextlib.contextmanager
    def undoing_if_idle(self, name: str) -> Iterator[None]:
        """Restore the file `name` on exit, unless the run has made progress meanwhile."""
        path, before = self / name, self._modification_times()
        content = path.read_bytes() if path.is_file() else None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if self._modification_times() == before and content is None:
                    path.unlink(missing_ok=True)
                elif (
                    self._modification_times() == before
                    and content is not None
                    and path.read_bytes() != content
                ):
                    replace_file(path, content, durable=False, urgent=False)

    def _modification_times(self) -> list[int | None]:
        paths = (self / name for name in ("checkpoints", "progress.csv", "summary.json"))
        return [path.stat().st_mtime_ns if path.exists() else None for path in paths]

    def find_policy(self, at: str | int = "last") -> Path:
        """The policy file for `at`: `last`, `best`, or the steps of a policy saved for evaluation."""
        if not self.last_policy.exists():
            raise UsageError(f"{self.path} holds no trained policy. Give the --out folder of a run.")
        if at == "last":
            return self.last_policy
        saved = self.policy_steps()
        if at == "best" and self.best_policy.exists():
            return self.best_policy
        if isinstance(at, int) and (later := [steps for steps in saved if steps >= at]):
            return self.policy_at(later[0])
        known = f"It has `last`, and policies up to {saved[-1]} steps." if saved else "It has only `last`."
        raise UsageError(f"{self.path} has no policy at {at}. {known} Train with eval.every_steps for more.")

    @contextlib.contextmanager
    def lock(self, role: str) -> Iterator[None]:
        """Lock the folder against other processes of this `role`, until exit or this process's death."""
        lock = FileLock(self.path.absolute() / f".{role}.lock", timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = lock.acquire()
        except Timeout:
            raise UsageError(
                f"{self.path} is in use by another {role}. Stop that one, or choose another folder."
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write to {self.path}: {error.strerror}. Choose another folder."
            ) from None
        with held:
            yield
