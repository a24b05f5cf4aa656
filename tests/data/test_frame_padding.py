"""`env.frame_padding`: whatever builds a frame stack pads it in the same way."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from rollcast.loading import env_for
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets.loading import load_data
from rollcast_proto.errors import UsageError
from tests.support.envs import Trace, env
from tests.support.inprocess import resolved, settings_for

PADDING = [-1.0, -2.0, -3.0]
STACK = "env.frame_stack=3", f"env.frame_padding={PADDING}"


def traces(num_envs, mode):
    return gym.vector.SyncVectorEnv([Trace] * num_envs, autoreset_mode=mode)


def assert_padded(stacks):
    """A frame of `Trace` ends in its step, so the newest frame tells what the others must be."""
    stacks = stacks.reshape(-1, 3, 3)
    expected = stacks[:, -1:] - np.outer([2, 1, 0], [0, 0, 1])
    before_start = expected[..., 2] < 0
    assert before_start.any()
    expected[before_start] = PADDING
    np.testing.assert_array_equal(stacks, expected)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_env_servers_horizons_and_the_replay_buffer_agree(local, mode):
    """A horizon's first stacks are the env server's own."""
    name = f"{__name__}:traces" if mode else env("Trace")
    vector = {"vector": True, "kwargs": {"mode": mode}} if mode else {}
    run = local(name, *STACK, "env.count=2", "rollout.horizon=5", "policy.compile=false", env=vector)
    buffer = ReplayBuffer(run.config, run.spec, capacity=20)
    seen = []
    for _ in range(6):
        fragments = run.collect()
        horizon = Horizon(run.config, run.spec, fragments)
        seen.append(horizon.observations[0][horizon.valid])
        buffer.add(horizon)
        run.update(fragments)
    assert_padded(np.concatenate(seen))
    batch = buffer.batch(np.arange(buffer.oldest, buffer.written), gamma=1)
    np.testing.assert_array_equal(batch.observations[0], np.concatenate(seen)[-20:])
    assert_padded(batch.next_observations[0])


def test_a_data_set_and_a_plain_env_are_padded(tmp_path):
    steps = np.float32([0, 1, 2, 3, 0, 1, 2])
    observations = np.column_stack([steps * 0 + 7, np.cumsum(steps == 0), steps]).astype(np.float32)
    ends = np.roll(steps == 0, -1)
    np.savez(tmp_path / "d.npz", observations=observations, actions=np.arange(7) % 5, terminations=ends)
    config, spec = resolved(settings_for(env("Trace"), *STACK, "algo=bc", data=str(tmp_path / "d.npz")))
    batch = load_data(config, spec, 0, torch.device("cpu")).buffer.batch(np.arange(7), gamma=1)
    assert_padded(batch.observations[0])
    assert_padded(batch.next_observations[0][~ends])

    plain = env_for(config)
    assert_padded(np.stack([plain.reset(seed=0)[0], plain.step(0)[0], plain.reset()[0]]))


def test_a_padding_that_does_not_fit_is_refused(local, tmp_path):
    with pytest.raises(UsageError, match="has 3 numbers, but one frame has 4"):
        resolved(settings_for("CartPole-v1", *STACK))
    teacher = rollcast.Agent.new("CartPole-v1", {"env": {"frame_stack": 2, "frame_padding": "zeros"}})
    teacher.save(tmp_path / "teacher")
    with pytest.raises(UsageError, match=r"Set env\.frame_padding=zeros"):
        local(
            "CartPole-v1", "algo=distil", "env.frame_stack=2", distil={"teacher": str(tmp_path / "teacher")}
        )
