"""Other people's files run no code unasked, secrets stay private, and outputs destroy nothing."""

import json
import shutil
import sys

import pytest
import safetensors.torch
from typer.testing import CliRunner

import rollcast
from benchmarks import runs
from rollcast import cli
from rollcast.cli.app import build_app
from rollcast.outputs import require_replaceable
from rollcast.results.comparison import compare_runs
from rollcast.results.export import export_onnx
from rollcast.steering import tracking
from rollcast_learner.algorithms.restoring import Restorer
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_runtime import usercode
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL

CODE = """
import pathlib, gymnasium, torch, rollcast
pathlib.Path(__file__).with_name("imported").touch()
def make(**kwargs):
    return gymnasium.make("CartPole-v1")
def wrap(env):
    return env
def encoder(space):
    return torch.nn.Linear(4, 4)
def watch(update):
    pass
class Own(rollcast.PPO):
    @classmethod
    def make_policy(cls, config, spec):
        return super().make_policy(config, spec)
"""
KEY = "sk-0123456789abcdef"


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switches to another user, in a folder of their own, who has loaded nothing yet."""

    def become(name):
        (home := tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(home)
        monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
        monkeypatch.setattr(usercode, "_folders", [])
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not entry.startswith(str(tmp_path))])
        sys.modules.pop("theirs", None)
        (tmp_path / "author/imported").unlink(missing_ok=True)
        return home

    yield become
    sys.modules.pop("theirs", None)


def authored(become, env="CartPole-v1", *assignments):
    (become("author") / "theirs.py").write_text(CODE)
    LocalRun("run", env, *SMALL, "steps=256", "eval.episodes=1", *assignments).finish(1)
    return become("stranger").with_name("author") / "run"


def test_a_policy_file_calls_nothing_that_it_names(become, tmp_path):
    file = authored(become) / "policies/last.safetensors"
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    for name in ("os:mkdir", "rollcast:VectorEnv"):
        config = json.loads(metadata["config"])
        config["env"] |= {"id": name, "kwargs": {"path": str(tmp_path / "made")}}
        safetensors.torch.save_file(
            safetensors.torch.load_file(file), "p.safetensors", metadata | {"config": json.dumps(config)}
        )
        with pytest.raises(rollcast.UsageError, match=f"env.id = {name}"):
            rollcast.make_env("p.safetensors")
    done = command("eval", "p.safetensors")
    assert done.returncode == 2 and "--trust" in done.stderr and not (tmp_path / "made").exists()


ENV_USES = [
    lambda run, **trust: rollcast.evaluate(run, **trust),
    lambda run, **trust: rollcast.make_env(run, **trust),
]
RUN_USES = [
    lambda run, **trust: rollcast.fork(run, "fork", debug=True, progress=False, **trust),
]
POLICY_USES = [
    lambda run, **trust: rollcast.load(run, **trust),
    lambda run, **trust: rollcast.train(
        "CartPole-v1", init_from=run, steps=1, out="warm", debug=True, progress=False, **trust
    ),
]


@pytest.mark.parametrize(
    ("settings", "uses"),
    [
        (["theirs.py:make"], ENV_USES + RUN_USES),
        (["theirs:make"], ENV_USES + RUN_USES),
        (["CartPole-v1", "env.wrappers=theirs.py:wrap"], ENV_USES + RUN_USES),
        (["CartPole-v1", "eval.wrappers=theirs.py:wrap"], ENV_USES[:1]),
        (["CartPole-v1", "callbacks=theirs.py:watch"], RUN_USES),
        (["CartPole-v1", "policy.factory=theirs.py:encoder"], POLICY_USES + ENV_USES + RUN_USES),
        (["CartPole-v1", "algo=theirs.py:Own"], POLICY_USES + ENV_USES + RUN_USES),
    ],
    ids=lambda value: value[-1] if isinstance(value[-1], str) else "",
)
def test_a_strangers_code_runs_only_once_it_is_trusted(become, settings, uses):
    run = authored(become, *settings)
    for use in uses:
        with pytest.raises(rollcast.UsageError, match=r"author/theirs\.py(?s:.*)--trust"):
            use(run)
    assert not run.with_name("imported").exists() and str(run.parent) not in sys.path
    uses[0](run, trust=True)
    assert run.with_name("imported").exists()
    become("stranger")
    uses[-1](run)  # it is remembered
    become("author")
    uses[0](run)


@pytest.mark.parametrize(
    "line",
    [
        "eval RUN",
        "eval RUN --watch",
        "export RUN --onnx p.onnx",
        "verify RUN",
        "fork RUN --out fork",
        "config CartPole-v1 --out RUN",
        "config CartPole-v1 --init-from RUN",
        "train CartPole-v1 --out RUN --debug",
    ],
)
def test_every_command_asks_for_trust(become, monkeypatch, line):
    run = authored(become, "CartPole-v1", "algo=theirs.py:Own", "eval.every_steps=128")
    for name in ("reserve_stdout", "leave_pid_1", "configure_logging", "tune_process"):
        for module in (cli.options, cli.results, cli.training):  # these would change the test's own process
            monkeypatch.setattr(module, name, lambda *_: None, raising=False)
    words = [str(run) if word == "RUN" else word for word in line.split()]
    assert "--trust" in str(CliRunner().invoke(build_app(), words).exception)
    assert "--trust" in CliRunner().invoke(build_app(), [words[0], "--help"]).output
    assert not run.with_name("imported").exists()


def test_ones_own_name_for_code_does_not_cover_anothers(become):
    run = authored(become, "theirs.py:make")
    (own := become("stranger") / "theirs.py").write_text(CODE)
    rollcast.Agent.new("theirs.py:make")
    own.unlink()
    become("stranger")
    with pytest.raises(rollcast.UsageError, match="--trust"):
        rollcast.evaluate(run)
    assert rollcast.load(run).steps == 128  # which needs no env
    assert rollcast.evaluate(run, env="CartPole-v1").returns and not run.with_name("imported").exists()


@pytest.mark.long
def test_trust_reaches_a_runs_processes_and_a_home_may_be_read_only(become, monkeypatch):
    run = authored(become, "CartPole-v1", "env.wrappers=theirs.py:wrap", "eval.every_steps=128")
    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null/nowhere")
    assert command("train", "CartPole-v1", "--out", run).returncode == 2
    assert command("train", "CartPole-v1", "--out", run, "--trust").returncode == 0
    runs.train(
        run.with_name("own"), "theirs.py:make", *runs.sets(*SMALL, "steps=128", "eval.every_steps=128")
    )
    assert len(runs.rows(run / "eval.csv")) == 2 and runs.rows(run.with_name("own") / "eval.csv")


def test_a_checkpoint_cannot_smuggle_in_a_function_or_an_object():
    values = {
        "call": {"kind": "fixed", "is": ["system"], "in": "posix", "on": None},
        "file": {"kind": "object", "of": ["tempfile", "_TemporaryFileCloser"], "keys": []},
    }
    restorer = Restorer(Snapshot({}, values), {}, "cpu", {"system"})
    assert restorer.restore("call", None) is None
    with pytest.raises(rollcast.UsageError, match="make one there"):
        restorer.restore("file", None)


LICENSED = """
import gymnasium
class Licensed(gymnasium.Wrapper):
    def __init__(self, login):
        assert login["api_key"].startswith("sk-")
        super().__init__(gymnasium.make("CartPole-v1"))
        self.login, self.left = login, 40
    def step(self, action):
        self.left -= 1
        if not self.left:
            raise ConnectionError(f"refused: {self.login}")
        return super().step(action)
"""


def test_a_secret_is_only_in_files_that_are_its_owners_alone(tmp_path):
    (tmp_path / "licensed.py").write_text(LICENSED)
    settings = (*SMALL, "steps=512", f"env.kwargs.login.api_key={KEY}", "eval.episodes=1")
    done = command(
        "train", "licensed.py:Licensed", *runs.sets(*settings), "--out", "run", "--debug", cwd=tmp_path
    )
    assert done.returncode == 0 and "refused" in done.stderr and KEY not in done.stdout + done.stderr
    run = tmp_path / "run"
    holders = [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert {path.name for path in holders} == {"config.toml", "state.json"}
    assert not any(path.stat().st_mode & 0o077 for path in holders)
    assert KEY not in str(
        [tracking._saved_settings(RunFolder(run)), compare_runs([run, runs.ROOT / "tests/formats/2/sac"])]
    )

    rollcast.make_env(run).close()
    alone = shutil.copy(run / "policies/last.safetensors", tmp_path)
    with pytest.raises(rollcast.UsageError, match=r"--set env\.kwargs\.login\.api_key="):
        rollcast.evaluate(alone)
    rollcast.make_env(alone, login={"api_key": "sk-renewed"}).close()
    assert LocalRun(run, "licensed.py:Licensed", "env.kwargs.login.api_key=sk-renewed").state.done


def test_a_secret_in_a_change_makes_its_files_private(local):
    run = local(
        "CartPole-v1",
        *SMALL,
        "steps=512",
        callback=lambda update: update.set_env(metadata={"token": f"{KEY}{update.number}"}),
    )
    run.finish()
    holders = [path for path in run.out.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert len(holders) == 2 and not any(path.stat().st_mode & 0o077 for path in holders)


def test_an_output_replaces_only_a_file_of_its_own_kind(local, tmp_path):
    run = local("CartPole-v1", *SMALL, "steps=512")
    run.finish()
    policy = shutil.copy(run.out / "policies/last.safetensors", tmp_path / "p.safetensors")
    writers = {
        "a.onnx": lambda path: export_onnx(policy, path),
        "a.png": lambda path: rollcast.plot(run.out, out=path),
        "a.svg": lambda path: rollcast.plot(run.out, out=path),
        "a.gif": lambda path: rollcast.evaluate(policy, episodes=1, video=path),
        "a.safetensors": lambda path: rollcast.load(policy).save(path),
    }
    for name, write in writers.items():
        (path := tmp_path / name).write_text("print('mine')")
        with pytest.raises(rollcast.UsageError, match="Choose another name"):
            write(path)
        assert path.read_text() == "print('mine')"
        path.unlink()
        write(path)
        require_replaceable(path, path.suffix)
    with pytest.raises(rollcast.UsageError, match="Choose another name"):
        export_onnx(policy, policy)
    assert rollcast.load(policy).steps == 512


@pytest.mark.parametrize("name", ["changes.jsonl", "digests.csv", "policies/step-000000000128.safetensors"])
def test_a_new_run_refuses_a_folder_with_a_file_that_it_would_lose(tmp_path, name):
    (tmp_path / "policies").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(rollcast.UsageError, match=name):
        rollcast.train("CartPole-v1", out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"
