"""Updates on a GPU."""

import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

import rollcast
from benchmarks import runs
from benchmarks.data_envs import log_of, swing_up
from rollcast_policy.cuda_graphs import captured
from rollcast_policy.devices import choose_device
from tests.support.algorithms import algorithm
from tests.support.envs import env
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS, mostly_long

pytestmark = pytest.mark.usefixtures("gpu")

SHORT = ("rollout.horizon=8", "env.group_size=8", "ppo.minibatch=32", "steps=256")
SOON = {
    "sac": ("sac.warmup_steps=100", "sac.updates_per_step=0.1"),
    "dqn": ("dqn.warmup_steps=100", "dqn.updates_per_step=0.1"),
}
CASES = {
    "continuous": (*TASKS["continuous"], *SHORT, "ppo.clip={start=0.3,end=0.1}", "learner.shards=3"),
    "image": (*TASKS["standard_image"], *SHORT, "rollout.lag=1"),
    "recurrent": (*TASKS["recurrent"], *SHORT),
    "sac": (*TASKS["sac"], *SHORT, *SOON["sac"]),
    "dqn": (*TASKS["dqn"], *SHORT, *SOON["dqn"]),
    "crossq": (*TASKS["crossq"], *SHORT, "crossq.warmup_steps=100", "crossq.updates_per_step=0.1"),
    "goals": (*TASKS["goals"], *SHORT, *SOON["dqn"]),
    "recurrent_sac": (*TASKS["recurrent_sac"], *SHORT, *SOON["sac"]),
    "items": (*TASKS["items"], *SHORT, "policy.item_layers=1"),
    "subclass": (*TASKS["discrete"], *SHORT, algorithm("HeadPpo"), "learner.shards=2"),
    "self-play": ("pettingzoo.classic.tictactoe_v3:env", "env.count=8", *SHORT, "policy.hidden=[16]"),
}


def weights(run):
    return run.state.versions[run.state.version]


@pytest.mark.parametrize("name", mostly_long(CASES, "dqn"))
@pytest.mark.exact
def test_it_learns_what_a_cpu_does_and_repeats_through_a_resume(local, tmp_path, name):
    on_cpu, whole = local(*CASES[name]), local(*CASES[name], device="cuda")
    # Without `detach`, the copies would tie the parameters' gradients to a stream that no graph can capture.
    first = {key: tensor.detach().cpu().clone() for key, tensor in whole.policy.named_parameters()}
    on_cpu.finish()
    with capture_logs() as logged:
        assert whole.finish()["exact"]
    assert not [entry for entry in logged if "CUDA graph" in entry["event"]]
    for updates in (3, None):
        LocalRun(tmp_path, *CASES[name], device="cuda").finish(updates)
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)

    cpu, cuda = (dict(rollcast.load(run.out).module.named_parameters()) for run in (on_cpu, whole))
    moved, apart = (sum((cpu[key] - other[key]).abs().sum().item() for key in cpu) for other in (first, cuda))
    assert apart < 0.02 * moved


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["algo=bc policy.recurrent=gru steps=16", "algo=iql steps=16", "algo=sac", "algo=ppo"]
)
def test_a_data_set_trains_there_too(local, tmp_path, case):
    np.savez(tmp_path / "log", **log_of(gym.make("Pendulum-v1"), swing_up, 1))
    task = "Pendulum-v1", *SHORT, *SOON["sac"], f"data={tmp_path}/log.npz", "policy.hidden=[8]", *case.split()
    on_cpu, on_gpu = (local(*task, device=device) for device in ("cpu", "cuda"))
    assert on_cpu.finish()["exact"] and on_gpu.finish()["exact"]
    assert weights(on_gpu).view("f") == pytest.approx(weights(on_cpu).view("f"), abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "more", "uploads", "launches"),
    [
        ("discrete", "ppo.epochs", 2, 6),
        ("image", "ppo.epochs", 2, 6),
        ("sac", "sac.updates_per_step", 3, 16),
        ("dqn", "dqn.updates_per_step", 2, 8),
    ],
)
def test_a_gradient_step_has_few_uploads_and_launches_and_never_waits(
    local, stand_in, name, more, uploads, launches
):
    """By the difference between two runs, one of which takes eight more steps in an update."""
    counts = []
    for steps in (8, 16):
        value = steps // 2 if more == "ppo.epochs" else steps / 64
        run = local(
            *TASKS[name], *SHORT, "sac.warmup_steps=0", "dqn.warmup_steps=0", f"{more}={value}", device="cuda"
        )
        run.update()
        fragments = run.collect()
        stand_in.counts.clear()
        run.update(fragments)
        counts.append(stand_in.counts.copy())
    each = {kind: count / 8 for kind, count in (counts[1] - counts[0]).items()}
    assert (
        "syncs" not in each
        and each["uploads"] <= uploads
        and 2 <= each["replays"] < each["launches"] <= launches
    )
    assert each["uploaded_bytes"] < (10_240 if name == "sac" else 8192)  # both its losses get the whole batch


@pytest.mark.long
@pytest.mark.exact
def test_a_buffer_that_does_not_fit_stays_on_the_host_and_changes_no_bit(local, stand_in):
    outcomes, sent = [], []
    for stand_in.free_bytes in (1 << 30, 1000):
        stand_in.counts.clear()
        run = local(env("Dot"), *CASES["dqn"][1:], device="cuda")
        run.finish()
        outcomes.append(runs.outcome(run.out))
        sent.append(stand_in.counts["uploaded_bytes"])
    assert outcomes[0] == outcomes[1] and sent[0] < sent[1]


@pytest.mark.long
def test_the_buffer_on_the_gpu_follows_the_hosts_as_it_wraps_and_grows(local):
    run = local(
        *CASES["dqn"],
        "dqn.buffer=700",
        "dqn.updates_per_step=0.01",
        "env.max_episode_steps=1",
        "steps=1024",
        device="cuda",
    )
    buffer = run.algorithm.buffer
    room = buffer._frames._room
    run.finish()
    rows = np.arange(buffer.written - len(buffer), buffer.written)
    saved = buffer.export(rows[0], buffer.written)
    frames = saved["frames0"][np.searchsorted(saved["frame_numbers"], saved["reached"])]
    reached = buffer.batch(rows, 0.9).next_observations[0]
    assert buffer._frames._room > room and np.array_equal(
        reached.cpu().numpy(), frames.reshape(reached.shape)
    )


@pytest.mark.long
@pytest.mark.exact
def test_a_loss_that_cannot_be_captured_runs_plainly_to_the_same_bits(local):
    with capture_logs() as logged:
        peeking = local(*TASKS["discrete"], *SHORT, algorithm("Peeks"), device="cuda")
        peeking.finish()
    replayed = local(*TASKS["discrete"], *SHORT, device="cuda")
    replayed.finish()
    assert [entry["event"] for entry in logged].count("a step runs without a CUDA graph") == 1
    assert runs.outcome(peeking.out) == runs.outcome(replayed.out)


@pytest.mark.long
def test_bfloat16_comes_close(local):
    rows = [
        local(*CASES["image"], f"learner.precision={precision}", device="cuda").update()
        for precision in ("float32", "bfloat16")
    ]
    assert rows[0]["value_loss"] != rows[1]["value_loss"] == pytest.approx(rows[0]["value_loss"], rel=0.1)


def test_a_network_with_no_deterministic_kernel_trains_as_not_exact(local):
    factory = f"policy.factory={runs.ROOT}/tests/support/networks.py:pooled"
    summary = local(*TASKS["image"], *SHORT, factory, device="cuda").finish()
    [reason] = summary["inexact_reasons"]
    assert summary["status"] == "finished" and not summary["exact"] and "adaptive_avg_pool2d" in reason


def test_a_memory_trains_in_the_precision_that_it_acts_in(local):
    run = local(*TASKS["recurrent"], "ppo.lr=0", device="cuda")
    assert not torch.backends.cudnn.allow_tf32 and run.update()["approx_kl"] < 1e-11


def test_auto_falls_back_from_a_gpu_that_cannot_compute_and_says_why(stand_in):
    stand_in.too_old = True
    with capture_logs() as logged:
        assert choose_device("auto").type == "cpu"
    assert "no kernel image" in logged[0]["because"]
    with pytest.raises(rollcast.UsageError, match=r"no kernel image[^\n]*\nInstall a build"):
        choose_device("cuda")


def test_a_process_takes_the_gpu_of_its_place(stand_in):
    stand_in.gpus = 3
    assert [choose_device(*asked).index for asked in (("auto", 2), ("cuda:1", 2), ("cuda",))] == [2, 1, 0]
    with pytest.raises(rollcast.UsageError, match="sees only 3"):
        choose_device("auto", 3)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_what_a_memory_learns_reaches_the_replicas_and_the_files(local, kind):
    run = local(*CASES["recurrent"], f"policy.recurrent={kind}", device="cuda")
    name = "trunks.0.memory.cells.weight_hh_l0"
    first = run.state.weights.named(weights(run))[name]
    run.finish()
    published = run.state.weights.named(weights(run))[name]
    assert not torch.equal(first, published)
    assert torch.equal(published, rollcast.load(run.out).module.state_dict()[name])


def test_tf32_is_on_only_in_the_updates_of_a_run_that_asks_for_it(local, monkeypatch):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen = []
    monkeypatch.setattr(rollcast.PPO, "update", lambda *_: seen.append(allowed()))
    for asked in (True, False):
        local(*TASKS["discrete"], *SHORT, f"learner.tf32={asked}", device="cuda").update()
    assert seen == [(True, True), (False, False)] and not torch.utils.deterministic.fill_uninitialized_memory


def test_a_gpu_in_exclusive_mode_is_named(stand_in, monkeypatch):
    def busy(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch.cuda, "set_device", busy)
    with pytest.raises(rollcast.UsageError, match="exclusive mode"):
        choose_device("auto")


def test_an_old_graph_is_freed_before_a_capture_begins():
    class Old:
        pass

    old, alive = Old(), []
    old.cycle, reference = old, weakref.ref(old)
    del old
    captured(lambda: alive.append(reference() is not None))
    assert alive and not any(alive)
