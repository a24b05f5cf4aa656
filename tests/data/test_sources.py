"""What a run takes from the run that it starts from, and how it goes on once that has moved."""

import copy
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast.results.verification import verify_run
from rollcast.steering.forks import prepare_fork
from rollcast_policy.saved import Learned, read_source
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.trust import trusting
from tests.data.test_files import minari_home, saved  # noqa: F401
from tests.support.inprocess import LocalRun

PLAIN = "policy.hidden=[8]", "policy.compile=false"
SHORT = *PLAIN, "env.count=2", "rollout.horizon=8", "steps=48"


def iql(out, *assignments, scale=1.0):
    seen = np.random.default_rng(0).normal(size=(50, 2))
    data = saved({}, observations=seen, actions=seen[:, 0], rewards=scale * seen[:, 1], terminals=[1] * 50)
    return LocalRun(out, "", "algo=iql", f"data={data}", *PLAIN, "rollout.horizon=2", "steps=4", *assignments)


def as_file(run, learned):
    file = run.out.with_suffix(".safetensors")
    file.write_bytes(replace(read_source(str(run.out)), learned=learned).to_bytes())
    return file


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("source", ["folder", "file", "folder of format 3"])
def test_iql_goes_on_with_its_critics_and_their_unit(tmp_path, source):
    first = iql(tmp_path / "first")
    first.finish()
    if source == "folder of format 3":
        as_file(first, Learned()).replace(first.folder.last_policy)
    name = as_file(first, first.state.learned()) if source == "file" else first.out
    heir, before = iql(tmp_path / "heir", f"init_from={name}", "seed=1", scale=3.0).algorithm, first.algorithm
    assert all(same(getattr(heir, name), getattr(before, name)) for name in ("policy", "critics", "targets"))
    assert (heir.reward_unit, heir.advantage_size) == (before.reward_unit, before.advantage_size)


def test_iql_refuses_a_file_of_its_own_without_critics(tmp_path):
    first = iql(tmp_path / "first")
    first.finish()
    with pytest.raises(UsageError, match="lacks the critics"):
        iql(tmp_path / "heir", f"init_from={as_file(first, Learned())}")


class Extended(rollcast.PPO):
    def setup(self):
        super().setup()
        self.heads = {"cost": torch.nn.Linear(4, 1)}
        self.target = copy.deepcopy(self.heads["cost"])
        self.price = torch.zeros((), requires_grad=True)
        self.by_torch = torch.nn.Linear(1, 1)
        self.descent = torch.optim.SGD(self.by_torch.parameters(), 0.1)
        self.anchor = copy.deepcopy(self.policy)
        self.updates = 0

    def take_over(self, numbers):
        self.updates = int(numbers["updates"])

    def update(self, horizon):
        super().update(horizon)
        self.move_towards(self.target, self.heads["cost"], 0.5)
        self.updates += 1

    def loss(self, batch):
        return (
            super().loss(batch) + (self.heads["cost"](batch.observations[0]) + self.price - 1).square().mean()
        )


class Namesake(rollcast.PPO):
    def setup(self):
        super().setup()
        self.price = torch.zeros((), requires_grad=True)


def test_a_users_algorithm_goes_on_with_what_it_trained(local):
    task = "CartPole-v1", *SHORT, "ppo.epochs=1"
    first = local(*task, f"algo={__name__}:Extended")
    first.finish()
    task += f"init_from={first.out}", "seed=1"
    heir, before = local(*task, f"algo={__name__}:Extended").algorithm, first.algorithm
    assert same(heir.heads["cost"], before.heads["cost"]) and same(heir.by_torch, before.by_torch)
    assert same(heir.target, before.target) and heir.price == before.price != 0 and heir.updates == 3
    assert same(heir.anchor, heir.policy) and same(heir._anchors[0].start, heir.policy)
    assert local(*task, f"algo={__name__}:Namesake").algorithm.price == 0


def test_crossq_keeps_its_predictors_and_takes_the_temperature_that_is_set(local):
    task = (
        "Pendulum-v1",
        *SHORT,
        "algo=crossq",
        "crossq.warmup_steps=40",
        "crossq.batch=8",
        "crossq.buffer=99",
    )
    first = local(*task, "crossq.updates_per_step=0.25")
    first.finish()
    heir = local(*task, f"init_from={first.out}", "seed=1", "crossq.initial_alpha=0.5").algorithm
    assert same(heir.predictors, first.algorithm.predictors) and same(heir.policy, first.policy)
    assert heir.alpha().item() == pytest.approx(0.5)


def test_a_student_goes_on_after_its_teacher_has_moved(tmp_path, monkeypatch):
    for name, seed in (("teacher", 0), ("another", 1)):
        LocalRun(name, "CartPole-v1", *SHORT, f"seed={seed}").finish(0)
    task = "CartPole-v1", *SHORT, "algo=distil", "checkpoint.keep=1", "distil.teacher=teacher"
    whole = LocalRun("whole", *task).finish()
    LocalRun(out := tmp_path / "parts", *task).finish(1)

    (tmp_path / "teacher").rename("moved")
    with pytest.raises(UsageError, match=r"other settings: distil\.teacher"):
        LocalRun(out, *task, "distil.teacher=another")
    LocalRun(out, *task, "distil.teacher=moved").finish(1)
    shutil.rmtree("moved")
    monkeypatch.chdir(tmp_path / "another")
    prepare_fork(RunFolder(out), RunFolder(tmp_path / "fork"), None, None, {})
    for folder in (out, tmp_path / "fork"):
        summary = LocalRun(folder, *task).finish()
        assert summary["exact"] and summary["weights_sha256"] == whole["weights_sha256"]
    assert verify_run(RunFolder(out), "cpu").agree


def test_a_run_is_verified_from_its_start_after_its_source_has_gone(tmp_path):
    iql(tmp_path / "first").finish()
    iql(tmp_path / "heir", "init_from=first", "checkpoint.keep=1").finish()
    shutil.rmtree("first")
    assert verify_run(RunFolder(tmp_path / "heir"), "cpu").agree


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Leaves a project with a network in `far_net.py`, and a run of it, for another folder."""

    def leave(factory):
        for name in ("project", "other"):
            (tmp_path / name).mkdir()
        monkeypatch.setattr("rollcast_runtime.usercode._folders", [])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.chdir(tmp_path / "project")
        (tmp_path / "project/far_net.py").write_text(
            "import torch\nmake = lambda space: torch.nn.Linear(4, 4)"
        )
        LocalRun("first", "CartPole-v1", *SHORT, f"policy.factory={factory}").finish(0)
        monkeypatch.chdir(tmp_path / "other")

    yield leave
    sys.modules.pop("far_net", None)


@pytest.mark.parametrize("factory", ["far_net.py:make", "far_net:make"])
def test_an_inherited_network_is_named_so_that_any_folder_finds_it(tmp_path, elsewhere, factory):
    elsewhere(factory)
    heir = LocalRun("heir", "CartPole-v1", *SHORT, "init_from=../project/first")
    assert heir.config.policy.factory == f"{(tmp_path / 'project').resolve().as_posix()}/far_net.py:make"


def test_a_teacher_whose_code_has_moved_says_where_to_put_it(tmp_path, elsewhere):
    elsewhere("far_net.py:make")
    task = "CartPole-v1", *SHORT, "algo=distil", "distil.teacher=../project/first"
    LocalRun("student", *task).finish(1)
    (tmp_path / "project").rename(tmp_path / "archive")
    with pytest.raises(UsageError, match=r"no file far_net.py in .*other, or in .*project.*copy the file"):
        LocalRun("student", *task)
    shutil.copy(tmp_path / "archive/far_net.py", ".")
    with trusting(True):
        assert LocalRun("student", *task).finish()["exact"]


@pytest.mark.long
@pytest.mark.parametrize(
    "flags", [["--init-from"], ["--algo", "distil", "--teacher"]], ids=lambda own: own[-1]
)
@pytest.mark.exact
def test_commands_go_on_from_a_source_in_another_folder(tmp_path, elsewhere, flags):
    def command(*arguments, folder="."):
        done = subprocess.run([sys.executable, "-m", "rollcast", *arguments], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    elsewhere("far_net.py:make")
    command("train", "CartPole-v1", *runs.sets(*SHORT), *flags, "../project/first", "--out", "run")
    shutil.rmtree("../project/first")
    command(
        "train", "--config", "other/run/config.toml", "--steps", "96", "--out", "other/run", folder=tmp_path
    )
    command("verify", "other/run", folder=tmp_path)
