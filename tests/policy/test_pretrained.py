"""A user's network with BatchNorm, dropout and frozen layers."""

import numpy as np
import pytest
import torch
from torch import nn

import rollcast
from benchmarks import runs
from rollcast_learner.storage.checkpoints import Checkpoints
from rollcast_proto import codec
from tests.support.envs import env
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL, like_sac, mostly_long

FROZEN_BYTES = 4 * 256 * 256


def regularised(space):
    return nn.Sequential(nn.Linear(space.shape[0], 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3))


def partly_frozen(space):
    """Its BatchNorm is frozen, but was never told `.eval()`."""
    frozen = nn.Sequential(nn.Linear(4, 256), nn.BatchNorm1d(256), nn.Linear(256, 256)).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(256, 8))


def factory(name):
    return f"policy.factory={__name__}:{name}"


def test_the_first_ratio_is_1_though_batch_norm_and_dropout_train(local):
    ratios, dropped = [], []
    run = local("CartPole-v1", *SMALL, factory("regularised"), "ppo.lr=0", "policy.compile=false")
    run.policy.actor.weight.detach().normal_()
    module = run.policy.trunks[0].encoder.module
    module[3].register_forward_hook(lambda _, x, y: dropped.append(not torch.equal(x[0], y)))
    ratios += [run.update()["approx_kl"] for _ in range(2)]
    assert ratios == [0, 0] and any(dropped) and module[1].num_batches_tracked > 0
    assert module[1].running_mean.abs().max() > 0 and module.training


@pytest.mark.parametrize("algo", mostly_long(["ppo", "dqn", "sac"], "ppo"))
@pytest.mark.exact
def test_they_resume_to_the_same_weights_and_act_without_chance(tmp_path, algo):
    task = "Pendulum-v1" if algo == "sac" else "CartPole-v1", *SMALL, factory("regularised"), "steps=640"
    task += () if algo == "ppo" else like_sac(algo)
    whole = LocalRun(tmp_path / "whole", *task).finish()
    LocalRun(tmp_path / "parts", *task).stop(3)
    parts = LocalRun(tmp_path / "parts", *task).finish()
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]
    trained = rollcast.load(tmp_path / "whole")
    seen = np.ones(trained.spec.observation[0].shape)
    assert trained.value(seen) == trained.value(seen)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_frozen_weights_stay_travel_once_and_are_written_once(tmp_path, algo):
    task = (
        tmp_path,
        "CartPole-v1",
        *SMALL,
        factory("partly_frozen"),
        "checkpoint.every_seconds=0",
        "steps=768",
    )
    run = LocalRun(*task, *(like_sac(algo) if algo == "dqn" else ()))
    before = {name: tensor.clone() for name, tensor in run.policy.state_dict().items() if "module.0." in name}
    earlier = run.state.versions[0]
    run.stop(3)
    [weights] = run.state.live_weights().values()
    partial = codec.decode([*map(bytes, codec.encode(weights.without_frozen()))])
    assert partial.values.size < FROZEN_BYTES and np.array_equal(partial.laid_over(earlier), weights.values)

    resumed = LocalRun(*task)
    assert resumed.finish()["exact"]
    assert all(torch.equal(tensor, resumed.policy.state_dict()[name]) for name, tensor in before.items())
    sizes = [path.stat().st_size for path in (tmp_path / "checkpoints").rglob("*.safetensors")]
    assert len(sizes) > 3 and sum(size > FROZEN_BYTES for size in sizes) == 1
    assert Checkpoints(resumed.folder).newest().state.version == 6


@pytest.mark.long
@pytest.mark.exact
def test_a_pretrained_resnet_on_two_servers(tmp_path):
    from tests.support.resnet import ResNet

    try:
        original = ResNet(None).backbone.state_dict()
    except OSError as error:
        pytest.skip(f"the weights cannot be fetched here: {error}")
    own = "policy.factory=tests.support.resnet:ResNet", "env.kwargs={height=32,width=32}"
    task = (
        env("Dot"),
        *SMALL,
        *own,
        "policy.hidden=[32]",
        "ppo.gamma=0",
        "ppo.epochs=4",
        "ppo.lr=2e-3",
        "steps=1536",
    )
    summary = runs.train(tmp_path / "run", task[0], *runs.sets(*task[1:]), "--env-servers", 2)
    assert summary["exact"] and rollcast.evaluate(tmp_path / "run", episodes=3).mean > 7
    trained = rollcast.load(tmp_path / "run").module.trunks[0].encoder.module.backbone.state_dict()
    moved = {
        name.split(".")[0] for name, tensor in trained.items() if not torch.equal(tensor, original[name])
    }
    assert moved == {"layer4"}
