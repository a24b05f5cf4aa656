"""Compiled functions against torch, and minibatches in slices."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from torch.nn import functional

import rollcast
from benchmarks import runs
from rollcast_inference import lanes
from rollcast_learner.algorithms import compiling, gradient_step
from rollcast_learner.algorithms.thread_pool import ThreadPool
from rollcast_policy.compiler import comparison, program
from rollcast_policy.compiler.operators import OPERATORS
from rollcast_policy.compiler.program import Program
from rollcast_policy.networks.trimming import extents_of, trimmed, trimming_to
from rollcast_proto.spaces import Part
from tests.support.algorithms import algorithm
from tests.support.envs import env
from tests.support.inprocess import LocalRun
from tests.support.networks import network
from tests.support.tasks import MEMORY, SMALL, TASKS


def compare(function, *shapes, frozen=False):
    """Record on some inputs, and replay on others. Gives whether it was compiled."""
    torch.manual_seed(0)
    examples, inputs = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    program, expected = Program(function, examples, frozen), function(*inputs)
    outputs = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in expected]
    program.bind(inputs, outputs)()
    torch.testing.assert_close(outputs, list(expected), atol=1e-5, rtol=1e-4)
    return program.compiled


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) * x / (x.abs() + 2) - torch.sub(x, x.exp(), alpha=0.5) + x**3,
    "activations": lambda x: x.tanh() + x.relu() * x.sigmoid() + functional.softplus(x),
    "roots": lambda x: (x * x + 1).sqrt().log().reciprocal().clamp(max=5),
    "ties": lambda x: torch.minimum(x, x.clamp(-0.5, 0.5)) + torch.maximum(x, -x),
    "choices": lambda x: torch.where((x > 0) & (x < 1), x, 0.25).masked_fill(x <= -1, 2.0),
    "sums": lambda x: x.sum(0) * x.sum(1, keepdim=True) + x.view(2, 3, 4).sum(1).mean(0) + x.sum(),
    "products": lambda x: functional.linear(x, x.T @ x, x[0].detach()) @ x.T,
    "softmax": lambda x: x.log_softmax(0).gather(1, x.argmax(1, keepdim=True)),
    "pieces": lambda x: torch.cat([x[:, 1:3], *x.chunk(2, 1)[::-1], functional.pad(x, (1, 2))], 1),
    "rows and columns": lambda x: x[:, -1] * x[2, 1] + x.view(2, 3, 4)[1, :, 0].sum() + x.T[0],
    "indices": lambda x: x.index_select(1, torch.tensor([3, 0, 3])).T.unsqueeze(1).expand(-1, 2, -1),
    "smooth": lambda x: (
        functional.elu(x) + functional.silu(x) * functional.gelu(x) + functional.leaky_relu(x)
    ),
    "layer norm": lambda x: functional.layer_norm(x, (4,), x[0].detach() + x.sum(0), x.mean(0)),
    "losses": lambda x: (
        functional.huber_loss(x, x.tanh() / 2) + functional.mse_loss(x, x * x, reduction="none")
    ),
    "bounds": lambda x: x.clamp(x.detach().mean() - 0.5, x.detach().mean() + 0.5) * (x != 0) + x.softmax(1),
    "transposes": lambda x: (x * x + 1).rsqrt().view(2, 3, 4).transpose(0, 2) + x.detach().amax(0).mean(),
    "in place": lambda x: (x * 2).add_(1).relu_(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs(name):
    weight = torch.linspace(0.5, 1.5, 24).view(6, 4).requires_grad_()

    def function(x):
        y = FUNCTIONS[name](x * weight)
        return [y.detach(), *torch.autograd.grad((y * y).mean(), weight)]

    assert compare(function, (6, 4))


def _changed_through_a_view(x):
    y = x * 1
    y[0].add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x[0, 0] > 0 else -x,
        lambda x: torch.from_numpy(np.sin(x.numpy())),
        lambda x: torch.tensor(x.tolist()),
        lambda x: x.cumsum(0),
        lambda x: torch.div(x, 0.3, rounding_mode="floor"),
        lambda x: x.half().float(),
        _changed_through_a_view,
        lambda x: (x * 1).unsqueeze_(0) * x[:, :1],
        lambda x: (x[:1] * 1).squeeze_(),
        lambda x: (x * 1).gt_(0),
        lambda x: torch.tensor([x.mean(), x.sum()]),
        lambda x: x + torch.from_numpy(np.ones(4, np.float32)),
        lambda x: x + torch.as_tensor(np.ones(4, np.float32)),
        lambda x: x.scatter_add(1, torch.zeros(2, 2, dtype=torch.int64), x),
        lambda x: functional.pad(x.T, (1, -1)).T,
    ],
)
def test_what_cannot_be_replayed_is_left_to_torch(function):
    assert not compare(lambda x: [function(x)], (6, 4))


def test_neither_random_numbers_nor_changes_to_outside_tensors_are_frozen():
    count = torch.zeros(())
    for function in (lambda x: [x + torch.randn(3)], lambda x: [x + count.add_(1)]):
        assert not Program(function, [torch.zeros(3)]).compiled


@pytest.mark.parametrize("frozen", [False, True])
def test_new_weights_are_followed(frozen):
    layer = torch.nn.Conv2d(2, 16, 3, 2, 1).requires_grad_(False)
    x, y = torch.randn(3, 2, 8, 8), torch.empty(3, 16, 4, 4)
    program = Program(lambda x: [layer(x)], [x], frozen)
    layer.weight.mul_(-2)
    program.refresh()
    program.bind([x], [y])()
    assert program.compiled
    torch.testing.assert_close(y, layer(x))


MIXED = (env("Cue"), *SMALL, "env.kwargs.action=mixed", "env.kwargs.observation=nested")
RAGGED = (env("Cue"), *SMALL, "env.kwargs.action=multi_discrete")
SCHEDULED = (
    *TASKS["discrete"],
    "ppo.clip={start=0.2,end=0}",
    "ppo.entropy_coef={start=0.1,end=0}",
    "policy.activation=gelu",
    "policy.layer_norm=true",
)
USERS = ("CartPole-v1", *SMALL, f"policy.factory={network('sound')}")


@pytest.mark.parametrize(
    "task",
    [
        *(TASKS[name] for name in ("discrete", "continuous", "sac", "dqn", "recurrent_sac", "items")),
        (*TASKS["vector"], *MEMORY, "policy.recurrent=gru"),
        ("Taxi-v4", *SMALL),
        MIXED,
        RAGGED,
        USERS,
        SCHEDULED,
    ],
)
def test_the_algorithms_are_compiled_and_have_torchs_gradients(local, monkeypatch, task):
    bind, bound = Program.bind, set()

    def noting(program, inputs, outputs):
        bound.add(len(outputs) > 1)
        return bind(program, inputs, outputs)

    monkeypatch.setattr(Program, "bind", noting)
    monkeypatch.setattr(comparison, "_TOLERANCE", 1e-4)
    monkeypatch.setattr(compiling, "is_compared", lambda horizon: True)
    monkeypatch.setattr(lanes, "is_compared", lambda horizon: True)
    with capture_logs() as logged:
        summary = local(*task, "steps=512", "ppo.lr=0.01").finish()
    assert bound == {False, True} and "compiled_step" not in summary["health"]
    assert not [entry for entry in logged if "torch" in entry["event"]]


@pytest.mark.parametrize(
    ("task", "operation", "fault"),
    [
        ("discrete", "threshold_backward", lambda emit, gradient, *_: emit("Mul", gradient, 0.9)),
        ("lag", "exp", lambda emit, x: emit("Mul", emit("Exp", x), 1.02)),
        (
            "discrete",
            "argmax",
            lambda emit, x, dim, keepdim=False: emit("ArgMin", emit.name_of(x), axis=dim, keepdims=keepdim),
        ),
        ("sac", "softplus_backward", lambda emit, gradient, *_: emit("Mul", gradient, 0.0)),
        (
            "dqn",
            "gather",
            lambda emit, x, dim, index: emit("GatherElements", x, emit.graph.integers([[9]] * 32)),
        ),
    ],
)
def test_a_planted_fault_is_noticed_and_the_run_ends_in_torchs_weights(
    local, tmp_path, monkeypatch, task, operation, fault
):
    plain = local(*TASKS[task], "steps=768", "policy.compile=false")
    assert "compiled_step" not in plain.finish()["health"]
    monkeypatch.setitem(OPERATORS, operation, fault)
    LocalRun(tmp_path, *TASKS[task], "steps=768").finish(3)
    monkeypatch.undo()  # torch stays, even where the fault is gone
    summary = LocalRun(tmp_path, *TASKS[task], "steps=768").finish()
    assert "Plain torch has taken over" in summary["health"]["compiled_step"]
    assert summary["exact"], summary
    assert runs.outcome(tmp_path) == runs.outcome(plain.out)


def test_a_step_that_is_not_finite_only_when_compiled_is_taken_by_torch(local, monkeypatch):
    run = local(*TASKS["discrete"], "steps=768")
    run.update()
    monkeypatch.setattr(program, "_replay", lambda *_: 1 / 0)
    for step, _ in run.algorithm._backend._prepared.values():
        step._recordings._bound.clear()
    assert "in update 2" in run.finish()["health"]["compiled_step"]


@pytest.mark.parametrize("kept", [4, 8])
def test_items_past_a_recordings_extent_are_never_dropped_silently(kept):
    def function(table):
        return [trimmed(table, table[..., 0], training=True).sum(1)]

    table, total = torch.zeros(3, 12, 2), torch.zeros(3, 2)
    table[0, :4] = 1
    part = Part(kind="items", shape=(12, 2), dtype="float32")
    with trimming_to(extents_of([table.numpy()], [part])):
        replay = Program(function, [table]).bind([table], [total])
    table[1, :kept] = 1
    with contextlib.nullcontext() if kept == 4 else pytest.raises(Exception, match="out of data bounds"):
        replay()
        assert total[:, 0].tolist() == [4, kept, 0]


class Scatters(rollcast.PPO):
    """From its second update on, it moves each set's items to the far end of their table."""

    @rollcast.compiled
    def evaluate(self, batch):
        table = batch.observations[0]
        moved = table.index_select(1, torch.arange(table.shape[1] - 1, -1, -1))
        batch.observations[0] = torch.where(batch.moves[:, None, None], moved, table)
        super().evaluate(batch)

    def batch_columns(self, horizon):
        return {"moves": np.full(horizon.valid.shape, horizon.number > 0)}


@pytest.mark.parametrize("compiles", [True, False])
def test_items_count_wherever_a_loss_puts_them(local, compiles):
    task = (
        "benchmarks.envs:Free",
        "env.kwargs.kind=items",
        *SMALL,
        "env.max_items=24",
        "steps=384",
        f"policy.compile={compiles}",
    )
    plain, moved = local(*task), local(*task, f"algo={__name__}:Scatters")
    plain.finish()
    summary = moved.finish()
    assert summary["exact"] and "compiled_step" not in summary["health"]
    torch.testing.assert_close(moved.policy.state_dict(), plain.policy.state_dict(), atol=2e-4, rtol=0)


def test_without_compiling_nothing_is_recorded(local, monkeypatch):
    monkeypatch.setattr(Program, "__init__", None)
    assert local(*TASKS["discrete"], "steps=256", "policy.compile=false").finish()["status"] == "finished"


@pytest.mark.parametrize("how", ["tensor", "data", "number", "module", "item", "array", "global", "step"])
def test_a_compiled_loss_follows_what_is_replaced(local, tmp_path, how):
    task = (*TASKS["discrete"], "steps=640", algorithm("Replaces"), f"replaces.how={how}")
    whole = local(*task)
    whole.finish()
    assert [float(row["beta"]) for row in runs.rows(whole.out / "progress.csv")] == pytest.approx(
        [0.5**n for n in range(1, 6)], 1e-3
    )
    for updates in (2, None):
        summary = LocalRun(tmp_path, *task).finish(updates)
    assert runs.outcome(tmp_path) == runs.outcome(whole.out) and not summary["health"].get("compiled_step")


@pytest.mark.parametrize("name", ["continuous", "image", "recurrent", "sac"])
def test_slices_change_only_the_rounding(local, name):
    whole, sliced = (local(*TASKS[name], "steps=384", f"learner.threads={n}") for n in (1, 3))
    whole.finish()
    sliced.finish()
    torch.testing.assert_close(sliced.policy.state_dict(), whole.policy.state_dict(), atol=2e-4, rtol=0)


def test_helpers_change_no_bit(local, monkeypatch):
    digests = []
    for helpers in (0, 3):
        monkeypatch.setattr(gradient_step, "thread_pool", ThreadPool(helpers))
        digests.append(
            local(*TASKS["continuous"], "steps=512", "learner.threads=4").finish()["weights_sha256"]
        )
    assert digests[0] == digests[1]


def test_a_crew_works_at_once_and_passes_errors_on():
    thread_pool, meeting = ThreadPool(2), threading.Barrier(3)
    thread_pool.run([lambda: meeting.wait(60)] * 3)
    with pytest.raises(ZeroDivisionError):
        thread_pool.run([lambda: None, lambda: 1 / 0, lambda: None])


def test_a_marked_loss_that_is_no_mean_is_not_cut_into_slices(local):
    marked, plain = (
        local(*TASKS["discrete"], "steps=256", "learner.threads=2", algorithm(name)).finish()[
            "weights_sha256"
        ]
        for name in ("Sums", "SumsPlainly")
    )
    assert marked == plain
