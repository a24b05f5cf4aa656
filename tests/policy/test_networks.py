"""Normalisers, distributions and memory, against known answers."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

import rollcast
from rollcast.results.export import export_onnx
from rollcast_learner.data.horizon import Horizon
from rollcast_policy.networks.cores import make_core
from rollcast_policy.networks.distributions import ActionDistribution
from rollcast_policy.networks.normaliser import RunningMoments
from rollcast_policy.networks.sequences import Past
from rollcast_proto.config import PolicyConfig
from tests.support.envs import env
from tests.support.inprocess import resolved, settings_for

TINY = ("env.count=4", "rollout.horizon=32")


def test_running_moments_match_numpy():
    data, moments = np.random.default_rng(0).normal(3, 2, (300, 4)), RunningMoments((4,))
    for batch in np.split(data, [1, 100]):
        moments.add(batch)
    assert moments.mean == pytest.approx(data.mean(0), 1e-4) and moments.variance == pytest.approx(
        data.var(0), 1e-4
    )


def test_each_pixel_is_standardised_by_its_own_statistics(local):
    run = local(env("Dot"), *TINY, "env.frame_stack=2", "policy.hidden=[8]", "policy.normalize_pixels=true")
    fragments, inputs = run.collect(), run.policy.inputs
    horizon = Horizon(run.config, run.spec, fragments)
    seen = np.concatenate(horizon.observations[0])
    assert inputs([torch.tensor(seen)])[0].numpy() == pytest.approx(seen / 255, abs=1e-6)

    run.update(fragments)
    mean, deviation = (np.tile(figure(seen[:, 3:], 0), (2, 1, 1)) for figure in (np.mean, np.std))
    assert inputs([torch.tensor(seen)])[0].numpy() == pytest.approx((seen - mean) / deviation, abs=1e-3)
    assert inputs([torch.full(seen.shape, 1e4)])[0].unique().tolist() == [5]


def test_the_distribution_matches_torch_and_samples_what_it_says():
    _, spec = resolved(settings_for(env("Cue"), "env.kwargs.action=multi_discrete"))
    _, box = resolved(settings_for(env("Cue"), "env.kwargs.action=box"))
    distribution = ActionDistribution(
        type(spec)(family="other", observation=spec.observation, action=spec.action + box.action), 0.5
    )
    random = np.random.default_rng(0)
    heads = np.repeat(random.standard_normal((1, 11), np.float32), 20_000, 0)
    masks = np.repeat([[1, 1, 1, 0, 1, 1, 1, 0, 1]], 20_000, 0).astype(bool)
    noise = np.column_stack([random.normal(size=(20_000, 2)), random.gumbel(size=(20_000, 9))]).astype("f")
    actions = distribution.sample(*map(torch.tensor, (heads, masks, noise))).detach().numpy()
    log_probs, entropy = distribution.evaluate(*map(torch.tensor, (heads, masks, actions)))
    logits = torch.tensor(np.where(masks[0], heads[0, 2:], -np.inf)).split([2, 3, 2, 2])
    parts = [Normal(torch.tensor(mean), 0.5) for mean in heads[0, :2]] + [
        Categorical(logits=part) for part in logits
    ]
    expected = sum(
        part.log_prob(torch.tensor(column)) for part, column in zip(parts, actions.T, strict=True)
    ).numpy()
    assert log_probs.detach().numpy() == pytest.approx(expected, abs=1e-4)
    assert entropy[0].item() == pytest.approx(sum(part.entropy() for part in parts).item(), abs=1e-4)
    assert np.bincount(actions[:, 3].astype(int)) / 20_000 == pytest.approx(parts[3].probs.numpy(), abs=0.01)
    assert actions[:, :2].std(0) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("kind", ["lstm", "gru", "long"])
@pytest.mark.parametrize("chance", [0.0, 0.05, 0.7])
def test_unrolling_equals_stepping_and_clears_each_env_alone(kind, chance):
    torch.manual_seed(0)
    memory, x = (
        make_core(PolicyConfig(recurrent=kind, recurrent_size=4), 3),
        torch.randn(40, 5, 3, requires_grad=True),
    )
    cleared = np.random.default_rng(0).random((40, 5)) < [0, chance, chance, chance, chance]
    first = state = torch.randn(5, memory.state_size)
    outputs = []
    for t in range(40):
        output, state = memory(x[t], state)
        state = state * torch.tensor(~cleared[t])[:, None]
        outputs.append(output)
    unrolled, unroll = [], memory.unroll
    memory.unroll = lambda x, state: unrolled.append(x[..., 0].numel()) or unroll(x, state)
    factors, wanted = torch.randn(200, 4), [x, *memory.parameters()]
    expected = torch.cat(outputs)
    gradients = torch.autograd.grad((factors * expected).sum(), wanted)
    for ends in (cleared, torch.tensor(cleared)):  # in pieces by torch's own layers, and as it is compiled
        found = Past(first, ends).recall(memory, 0, lambda x: x, x.flatten(0, 1))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        own = torch.autograd.grad((factors * found).sum(), wanted)
        torch.testing.assert_close(own, gradients, atol=1e-4, rtol=1e-4)
    assert 0 < sum(unrolled) <= 4 * cleared.size


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_only_the_critic_sees_its_keys(local, tmp_path, algo):
    run = local(env("Secret"), *TINY, "steps=128", f"algo={algo}", "policy.critic_only=['secret']")
    run.finish()
    agent, seen = rollcast.load(run.out), {"seen": np.float32([0.3])}
    low, high = (seen | {"secret": {"a": np.float32([value, 0])}} for value in (-1, 1))
    assert agent.act(low)[0] == agent.act(high)[0] == agent.act(seen)[0]
    assert agent.value(low) != agent.value(high)
    if algo == "ppo":
        assert "secret" not in export_onnx(run.out, tmp_path / "policy.onnx").partition("\n")[2]


@pytest.mark.parametrize(
    ("keys", "words"), [(["secrt"], "keys are: secret.a, seen"), (["seen", "secret"], "whole observation")]
)
def test_critic_only_is_checked(local, keys, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local(env("Secret"), policy={"critic_only": keys})
