"""No way out of a policy gives an action that the env forbids."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rollcast
from rollcast.results.evaluation import Match, play_here
from rollcast.results.export import export_onnx
from rollcast.results.portable import Portable
from rollcast_policy.compiler.graph import open_session
from rollcast_proto.errors import ForbiddenAction
from rollcast_proto.gate import ActionGate
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import EnvSpec
from tests.support.inprocess import LocalRun

SEEN = spaces.Box(-np.inf, np.inf, (2,), np.float32)
ANY_NUMBER = st.floats(width=32) | st.sampled_from([0.0, 1.0, 2.0, -1.0, 0.5])


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.int64]))
    low, high = sorted(draw(st.lists(st.floats(-100, 100), min_size=2, max_size=2, unique=True)))
    if np.dtype(dtype).kind == "i":
        return spaces.Box(int(low), draw(st.sampled_from([int(high), np.iinfo(dtype).max])), (1,), dtype)
    high = draw(st.sampled_from([high + 0.1, np.inf]))
    return spaces.Box(dtype(low), dtype(high), draw(st.sampled_from([(), (2,)])), dtype)


choices = st.builds(spaces.Discrete, st.integers(1, 3), start=st.sampled_from([0, -2, 2**40]))
leaves = boxes() | choices | st.just(spaces.MultiDiscrete([2, 3])) | st.just(spaces.MultiBinary(2))
action_spaces = leaves | st.lists(leaves, min_size=1, max_size=3).map(spaces.Tuple)


def spec_for(space):
    action = parts_of(space, "action")
    masked = any(part.discrete for part in action)
    return EnvSpec(family="other", observation=parts_of(SEEN, "observation"), action=action, masked=masked)


def draw_mask(data, spec):
    elements = [st.lists(st.booleans(), min_size=size, max_size=size).filter(any) for size in spec.choices]
    return np.concatenate([data.draw(own) for own in elements])[None] if elements else None


def require_legal(space, spec, parts, mask):
    """`parts` has each leaf of one action."""
    assert all(map(spaces.Space.__contains__, getattr(space, "spaces", [space]), map(np.asarray, parts)))
    chosen = [np.ravel(x) - part.starts for part, x in zip(spec.action, parts, strict=True) if part.discrete]
    assert not chosen or mask[0, np.concatenate(chosen) + np.cumsum([0, *spec.choices[:-1]])].all()


def leaves_of(action):
    return action if isinstance(action, tuple) else [action]


@settings(max_examples=300)
@given(action_spaces, st.data())
def test_whatever_a_policy_gives_is_made_legal_or_refused(space, data):
    spec = spec_for(space)
    mask = draw_mask(data, spec)
    wire = np.float32([[data.draw(ANY_NUMBER) for _ in range(spec.action_width)]])
    tensors = torch.tensor(wire), None if mask is None else torch.tensor(mask)
    gate, in_torch = ActionGate(spec), ActionGate(spec, torch)
    assert gate.allows(wire, mask)[0] == in_torch.allows(*tensors)[0]
    if gate.allows(wire, mask)[0]:
        require_legal(space, spec, leaves_of(gate(wire, mask)[0]), mask)
        require_legal(space, spec, [x[0].numpy() for x in leaves_of(in_torch.batch(*tensors))], mask)
    else:
        with pytest.raises(ForbiddenAction):
            gate(wire, mask)


class Machine(gym.Env):
    """It raises at an action that it forbids."""

    observation_space = SEEN

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Tuple([spaces.Box(0.4, 1, (1,)), spaces.Discrete(2)])
        self.spec_ = spec_for(self.action_space)

    def reset(self, *, seed=None, options=None):
        mask = [option == size - 1 for size in self.spec_.choices for option in range(size)]
        self.mask = np.array([mask])
        return np.ones(2, np.float32), {"action_mask": self.mask[0]} if mask else {}

    def step(self, action):
        require_legal(self.action_space, self.spec_, leaves_of(action), self.mask)
        return np.ones(2, np.float32), 0.0, True, False, {}


@settings(max_examples=40)
@given(action_spaces, st.booleans(), st.data())
def test_whatever_it_sees_an_agent_and_its_export_keep_the_mask_and_the_bounds(space, scaled, data):
    config = {"policy": {"hidden": [4], "normalize_obs": scaled, "activation": "relu"}}
    agent = rollcast.Agent.new(lambda: Machine(space), config)
    exported = Portable(agent)
    for _ in range(8):
        seen, mask = np.float32([[data.draw(ANY_NUMBER) for _ in range(2)]]), draw_mask(data, agent.spec)
        with torch.no_grad():
            *parts, valid = exported(*(torch.tensor(x) for x in (seen, mask) if x is not None))
        require_legal(space, agent.spec, [x[0].numpy() for x in parts], mask)
        for sample in (False, True):
            try:
                action, _ = agent.act(seen[0], mask=None if mask is None else mask[0], sample=sample)
            except rollcast.UsageError:
                assert sample or not valid
            else:
                assert np.isfinite(seen).all() and (sample or valid)
                require_legal(space, agent.spec, leaves_of(action), mask)


def test_an_onnx_file_stays_legal_says_when_it_cannot_act_and_names_what_the_caller_must_do(tmp_path):
    wrapper = {"name": "gymnasium.wrappers:ClipReward", "max_reward": 7}
    config = {"env": {"wrappers": [wrapper], "add_timestep": True, "max_episode_steps": 5}}
    agent = rollcast.Agent.new(f"{__file__}:Machine", config | {"policy": {"recurrent": "gru"}})
    agent.save(tmp_path / "policy.safetensors")
    printed = export_onnx(tmp_path / "policy.safetensors", tmp_path / "policy.onnx")
    session = open_session((tmp_path / "policy.onnx").read_bytes())
    seen = np.float32([[1, 2, 0], [np.nan, 2, 0], [1, np.inf, 0]])
    state = np.full((3, agent.module.state_size), 0.5, np.float32)
    level, switch, after, valid = session.run(
        None, {"observation": seen, "mask": np.tile([False, True], (3, 1)), "state": state}
    )
    assert valid.tolist() == [True, False, False] and (switch == 1).all() and (level >= 0.4).all()
    assert (after == state).all(1).tolist() == [False, True, True]
    about = json.loads(session.get_modelmeta().custom_metadata_map["rollcast"])
    assert about["wrappers"] == [wrapper] and all(duty in printed for duty in about["caller_must"])
    assert "ClipReward" in printed and "number of steps" in printed


class Arm(Machine):
    def __init__(self, reach):
        super().__init__(spaces.Box(-reach, reach, (1,)))


@pytest.mark.parametrize("exclusive", [False, True])
def test_an_env_with_other_bounds_than_in_training_gets_no_action(tmp_path, exclusive):
    agent = rollcast.Agent.new(f"{__file__}:Arm", {"env": {"kwargs": {"reach": 50}}})
    agent.save(file := tmp_path / "policy.safetensors")
    narrow = {"env": {"kwargs": {"reach": 1}, "exclusive": exclusive}}
    for play in (
        partial(rollcast.evaluate, file, config=narrow),
        partial(rollcast.record, file, tmp_path / "set", config=narrow),
        partial(rollcast.make_env, file, reach=1),
    ):
        with pytest.raises(rollcast.UsageError, match=r"from -1 to 1.* trained on .*from -50 to 50"):
            play()


def test_an_env_whose_code_has_changed_its_spaces_gets_no_action(tmp_path, monkeypatch):
    rollcast.Agent.new(f"{__name__}:Machine").save(file := tmp_path / "policy.safetensors")
    monkeypatch.setattr(Machine.__init__, "__defaults__", (spaces.Box(0, 0.1, (1,)),))
    with pytest.raises(rollcast.UsageError, match="the same spaces"):
        play_here(Match(rollcast.load(file), 0), 1)


class Commands(gym.Env):
    """Its Dict keeps an order of its own. Only verb 0 and target 2 are allowed."""

    observation_space = SEEN
    action_space = spaces.Dict(verb=spaces.Discrete(2), target=spaces.Discrete(3))

    def __init__(self, flat):
        self.flat = flat

    def action_masks(self):
        return np.array([1, 0, 0, 0, 1]) if self.flat else {"verb": [1, 0], "target": [0, 0, 1]}

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), float(action == {"verb": 0, "target": 2}), True, False, {}


def commands(num_envs, flat):
    return gym.vector.SyncVectorEnv([partial(Commands, flat)] * num_envs)


@pytest.mark.parametrize("env", [["Commands"], ["commands", "env.vector=true"]])
def test_a_flat_mask_that_could_be_in_two_orders_is_refused(local, env):
    task = f"{__file__}:{env[0]}", *env[1:], "env.count=2", "rollout.horizon=4"
    assert local(*task, "env.kwargs.flat=false").update()["mean_return"] == 1
    with pytest.raises(rollcast.UsageError, match="Give it as a dict"):
        local(*task, "env.kwargs.flat=true")


class MasksLate(Machine):
    def __init__(self, after):
        super().__init__(spaces.Discrete(2))
        self.left = after

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.ones(2, np.float32), 0.0, False, False, {} if self.left > 0 else {"action_mask": [1, 0]}


def late_masks(num_envs, after):
    return gym.vector.SyncVectorEnv([partial(MasksLate, after)] * num_envs)


@pytest.mark.parametrize("env", [["MasksLate"], ["late_masks", "env.vector=true"]])
def test_masks_that_begin_in_mid_run_end_it(local, env):
    run = local(f"{__file__}:{env[0]}", *env[1:], "env.kwargs.after=20", "env.count=2", "rollout.horizon=32")
    with pytest.raises(rollcast.UsageError, match="gave none at its first `reset`"):
        run.update()


class Heedless(rollcast.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.std = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("floor", torch.ones(1))

    def greedy(self, observations, masks, state):
        assert self.std > 0 and self.floor > 0
        return rollcast.Decision(observations[0].new_zeros(observations[0].shape[0], self.spec.action_width))


class Idle(rollcast.Algorithm):
    @classmethod
    def make_policy(cls, config, spec):
        return Heedless(config, spec)

    def update(self, horizon):
        pass


def machines(num_envs):
    return gym.vector.SyncVectorEnv([Machine] * num_envs)


@pytest.mark.parametrize(
    "task",
    [
        (f"{__file__}:Machine",),
        (f"{__file__}:machines", "env.vector=true"),
        ("pettingzoo.classic.tictactoe_v3:env", "selfplay.pool=0"),
    ],
)
def test_a_policy_that_ignores_the_mask_ends_the_run_before_the_env_is_stepped(tmp_path, monkeypatch, task):
    monkeypatch.setattr(Idle, "trains_games", True)
    with pytest.raises(ForbiddenAction, match="its mask forbids"):
        LocalRun(tmp_path, *task, f"algo={__name__}:Idle", "env.count=2", "policy.compile=false").update()


def test_such_a_policy_is_neither_evaluated_nor_exported(tmp_path):
    agent = rollcast.Agent.new(f"{__file__}:Machine", {"algo": f"{__file__}:Idle"})
    agent.save(file := tmp_path / "policy.safetensors")
    with pytest.raises(rollcast.UsageError, match="its mask forbids"):
        rollcast.evaluate(file, episodes=1)


def test_a_replicas_probe_keeps_a_standard_deviation_positive(local):
    run = local("CartPole-v1", f"algo={__file__}:Idle", "policy.compile=false")
    assert run.engine.probe() == run.engine.probe()


def test_act_batch_takes_none_for_a_new_episode_and_names_other_mistakes():
    import pandas as pd

    agent = rollcast.Agent.new("CartPole-v1", {"policy": {"recurrent": "gru"}})
    rows = np.ones((2, 4), np.float32)
    first = agent.act(rows[0])[1]
    _, states = agent.act_batch(rows, [None, first])
    assert states == pytest.approx(np.stack([first, agent.act(rows[0], first)[1]]), abs=1e-6)
    for arguments, complaint in [
        ([pd.DataFrame(rows)], "to_numpy"),
        ([rows, first], "numbers for each observation"),
        ([rows, states * np.nan], "the state holds a NaN"),
        ([rows, None, [[True, True]]], "there are 1 masks"),
    ]:
        with pytest.raises(rollcast.UsageError, match=complaint):
            agent.act_batch(*arguments)
