"""What CUDA demands that a CPU does not: of graphs, streams, generators, kernels and forks."""

import contextlib
import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

import rollcast
from benchmarks import runs
from rollcast_config.settings import validate
from rollcast_env_server.factory.build import build_env
from rollcast_env_server.factory.generators import OwnStreams
from rollcast_env_server.inspection.report import inspect_env
from rollcast_policy import cuda_graphs
from rollcast_policy.cuda_graphs import captured
from rollcast_policy.devices import choose_device
from rollcast_runtime.trust import remember
from tests.support.inprocess import settings_for
from tests.support.simulators import simulator
from tests.support.standin import OlderTorch

pytestmark = pytest.mark.usefixtures("gpu")

TINY = ("env.count=2", "rollout.horizon=4", "steps=1e6", "policy.hidden=[4]")
SAC = ("Pendulum-v1", *TINY, "algo=sac", "sac.warmup_steps=0", "sac.updates_per_step=0.5", "sac.batch=8")


class Doubles(rollcast.PPO):
    def setup(self):
        super().setup()
        self.price = torch.nn.Parameter(torch.tensor(np.log(0.1)))

    def loss(self, batch):
        return super().loss(batch) + self.price.exp().float()


def autograd_nodes():
    gc.collect()
    found, nodes = set(), [x.grad_fn for x in gc.get_objects() if type(x) is torch.Tensor]
    for node in nodes:
        if node is not None and node not in found:
            found.add(node)
            nodes += [before for before, _ in node.next_functions]
    return len(found)


def test_gradient_steps_leave_no_autograd_nodes_behind(local):
    run, counts = local(*SAC, device="cuda"), []
    for _ in range(2):
        for _ in range(4):
            run.update()
        counts.append(autograd_nodes())
    assert counts[1] <= counts[0]


def test_a_graph_outlives_any_number_of_others():
    x = torch.eye(64, device=choose_device("cuda"))
    product = torch.zeros_like(x)

    def square():
        product.copy_(x @ x)

    gc.collect()
    gc.freeze()  # or each capture would look through all that earlier tests have left
    first = captured(square)
    for _ in range(33):
        captured(square)
    with capture_logs() as logged:
        together = [captured(square) for _ in range(33)]
    assert first is not square and together[0] is not square and "every stream" in logged[-1]["because"]
    del together[::2]
    for call in (first, *together):
        x += 1
        call()
        assert torch.equal(product, x @ x)


def test_a_loss_that_gathers_is_captured_where_scatter_add_waits(local, gpu, monkeypatch):
    task = "CartPole-v1", *TINY, "ppo.epochs=2", "steps=24"
    usual = local(*task, device="cuda")
    usual.finish()
    if not gpu:
        monkeypatch.setattr(cuda_graphs, "_scatter_waits", lambda: True)
    with capture_logs() as logged, OlderTorch(gpu) if gpu else contextlib.nullcontext():
        older = local(*task, device="cuda")
        older.finish()
    assert not [entry for entry in logged if "CUDA graph" in entry["event"]]
    assert runs.outcome(older.out) == runs.outcome(usual.out)


def test_parameters_of_two_dtypes_train_together(local):
    run = local("Pendulum-v1", *TINY, f"algo={__file__}:Doubles", "ppo.epochs=1", device="cuda")
    run.update()
    assert run.algorithm.price.dtype == torch.float64 and run.algorithm.price.item() < np.log(0.1)


def config_of(*task):
    remember(settings := settings_for(*task))
    return validate(settings)


@pytest.mark.parametrize(
    "task", [(simulator("Dice"),), ("benchmarks.robot:Robot", "env.vector=true", "env.kwargs.device=cuda")]
)
def test_an_env_that_draws_on_the_gpu_repeats(task):
    config = config_of(*task)
    report = inspect_env(config.env, config.atari, probe=True)
    assert report.unrepeatable is None and "torch" in report.generators


def test_an_env_has_its_own_stream_there_even_if_it_starts_cuda():
    config = config_of(simulator("Dice"))
    torch.manual_seed(5)
    made = [build_env(config.env, None, streams=OwnStreams(["torch"], seed)).unwrapped for seed in (1, 2, 1)]
    assert made[0].made_with == made[2].made_with != made[1].made_with
    drawn = torch.rand(1, device="cuda").item()
    torch.manual_seed(5)
    assert torch.rand(1, device="cuda").item() == drawn


@pytest.mark.parametrize(
    "touch",
    ["torch.ones(1, device='cuda')", pytest.param("torch.cuda.is_available()", marks=pytest.mark.long)],
)
def test_an_env_on_the_gpu_is_evaluated_after_the_caller_has_used_it(tmp_path, gpus_for_processes, touch):
    rollcast.Agent.new(simulator("Dice")).save(file := tmp_path / "policy.safetensors")
    script = f"import torch, rollcast; {touch}; print(rollcast.evaluate({str(file)!r}, episodes=2).lengths)"
    done = subprocess.run([sys.executable, "-c", script], env=gpus_for_processes[0], capture_output=True)
    assert done.stdout.strip() == b"[1, 1]", done.stderr.decode()


@pytest.mark.long
def test_a_jax_env_is_probed_and_keeps_its_precision(tmp_path):
    script = f"""
import jax
from tests.cuda.test_runtime import config_of, inspect_env
from tests.support import jax_envs
from tests.support.inprocess import LocalRun
for name, repeats in ("Drift", True), ("Jitters", False):
    config = config_of(f"tests.support.jax_envs:{{name}}", "env.vector=true")
    assert (inspect_env(config.env, config.atari, probe=True).unrepeatable is None) == repeats
precisions = set()
jax_envs.Drift.reset = lambda *given, reset=jax_envs.Drift.reset: (
    precisions.add(jax.config.jax_default_matmul_precision) or reset(*given)
)
task = "tests.support.jax_envs:Drift", "env.vector=true", "env.count=512", "env.group_size=512", "steps=1e6"
run = LocalRun({str(tmp_path)!r}, *task, "rollout.horizon=8")
[first] = run.collect()
run.points = [None]
run.rebuild_groups()
assert not first.columns["rewards"].any() and (first.frames[0] == run.collect()[0].frames[0]).all()
assert precisions == {{"highest"}}
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr  # in a process of its own, as JAX's threads would bar forks
