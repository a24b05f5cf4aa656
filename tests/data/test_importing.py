"""`rollcast import`, against Stable-Baselines3 itself."""

import base64
import copy
import io
import json
import pickle
import re
import sys
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor as TheirExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rollcast
from rollcast.results.export import export_onnx
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from tests.support import envs
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun

CAMERA = Box(0, 255, (44, 52, 3), np.uint8)
SPACES = {
    "vector": Box(-3, 5, (4,)),
    "doubles": Box(-3, 5, (2, 3), np.float64),
    "far": Box(5.4e6, 5.4e6 + 1, (2,), np.float64),
    "offset": Box(2, 5, (3,)),
    "counts": Box(0, 9, (3,), np.int64),
    "camera": CAMERA,
    "planes": Box(0, 255, (2, 40, 36), np.uint8),
    "grey": Box(0, 255, (40, 36), np.uint8),
    "grid": Box(0, 255, (9, 10, 2), np.uint8),
    "unit_image": Box(0, 1, (2, 40, 36)),
    "unit_table": Box(0, 1, (16, 18, 2)),
    "float_pixels": Box(0, 255, (2, 40, 36)),
    "depth": Box(-2, 9, (1, 40, 36)),
    "dict": Dict([("z", Box(-1, 1, (2,))), ("camera", CAMERA), ("a", Discrete(3)), ("m", MultiBinary(2))]),
    "boxes": Dict([("z", Box(-1, 4, (2,))), ("camera", CAMERA), ("a", Box(0, 3, (2, 2), np.float64))]),
    "pair": Dict(z=Box(-1, 4, (2,)), a=Box(0, 3, (2,))),
    "ids": Discrete(1500),
    "choice": Discrete(5),
    "choices": MultiDiscrete([3, 4]),
    "shifted": Discrete(5, start=1),
    "bits": MultiBinary(3),
    "torques": Box(np.float32([-3, 0]), np.float32([1, 0.5])),
    "free": Box(-np.inf, np.inf, (2,)),
    "free_doubles": Box(-np.inf, np.inf, (2,), np.float64),
}


class Spaces(envs.Base):
    """Random observations from the space that `sees` names, in episodes of 5 steps."""

    length = 5

    def __init__(self, sees="vector", does="torques"):
        self.observation_space, self.action_space = (copy.deepcopy(SPACES[name]) for name in (sees, does))

    def begin(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))

    def advance(self, action):
        return float(np.sum(action))

    def observe(self):
        return self.observation_space.sample()


ENV = f"{__name__}:Spaces"


def vector_of(sees="vector", does="torques"):
    return DummyVecEnv([partial(Spaces, sees, does)])


def model_of(kind, made, policy="MlpPolicy", use_sde=False, **arguments):
    """With weights large enough for the actions to follow the observations."""
    options = {"buffer_size": 100} if issubclass(kind, OffPolicyAlgorithm) else {}
    options |= {"use_sde": True} if use_sde else {}
    if policy != "LinearPolicy":
        arguments = {"net_arch": [16, 8]} | arguments
    if policy == "CnnPolicy":
        arguments = {"features_extractor_kwargs": {"features_dim": 32}} | arguments
    if kind is PPO:
        arguments["ortho_init"] = False
    model = kind(policy, made, policy_kwargs=arguments, seed=0, **options)
    with torch.no_grad():
        for name, tensor in model.policy.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(0, 1.2 * tensor[0].numel() ** -0.5)
            elif name.endswith(("ra_var", "scale")):
                tensor.uniform_(0.5, 2)
            elif tensor.ndim:
                tensor.normal_(0, 0.05)
            if name.endswith("cnn.0.weight") and not arguments.get("normalize_images", True):
                tensor /= float(made.observation_space.high.max())
    return model


@pytest.fixture
def imported(tmp_path):
    """Saves a model and its `VecNormalize`, and imports them. `edit` changes the zip's tensors and data."""

    def run(model, sees="vector", does="torques", edit=None, version=None, env=(), **options):
        model.save(file := tmp_path / "model.zip")
        if edit or version:
            rewrite(file, edit or (lambda tensors, data: tensors), version)
        if (normaliser := model.get_vec_normalize_env()) and "normaliser" not in options:
            normaliser.save(tmp_path / "n.pkl")
            options |= {"normaliser": tmp_path / "n.pkl", "trust": True}
        config = {"env": {"kwargs": {"sees": sees, "does": does}, **dict(env)}}
        rollcast.import_model(file, ENV, tmp_path / "policy", config=config, **options)
        return tmp_path / "policy"

    return run


def rewrite(file, edit, version=None):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    torch.save(edit(torch.load(io.BytesIO(members["policy.pth"])), data), weights := io.BytesIO())
    members |= {"data": json.dumps(data), "policy.pth": weights.getvalue()}
    members |= {"_stable_baselines3_version": version} if version else {}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def assert_same_actions(model, file, steps=20):
    """Each side steps its own env, with its own preprocessing, through several episodes."""
    agent, ours, theirs = rollcast.load(file), rollcast.make_env(file), model.get_env()
    theirs.seed(3)
    seen, (observation, _) = theirs.reset(), ours.reset(seed=3)
    taken = []
    for _ in range(steps):
        actions = model.predict(seen, deterministic=True)[0]
        np.testing.assert_allclose(agent.act(observation)[0], actions[0], atol=2e-4)
        seen = theirs.step(actions)[0]
        observation, _, over, _, _ = ours.step(actions[0])
        observation = ours.reset()[0] if over else observation
        taken.append(actions[0])
    assert len(np.unique(taken, axis=0)) > 1


FLOAT_CNN = {"policy": "CnnPolicy", "normalize_images": False}
CASES = {
    "ppo": (PPO, "vector", "torques", {}),
    "a2c": (A2C, "vector", "choices", {"net_arch": {"pi": [8, 9], "vf": [3]}, "activation_fn": torch.nn.ELU}),
    "trpo": (TRPO, "choices", "torques", {}),
    "maskable": (MaskablePPO, "vector", "choice", {}),
    "gsde": (PPO, "vector", "torques", {"use_sde": True, "squash_output": True}),
    "bits": (PPO, "doubles", "bits", {"net_arch": []}),
    "sac": (SAC, "bits", "torques", {"net_arch": {"pi": [24], "qf": [8]}}),
    "sac_gsde": (SAC, "vector", "torques", {"use_sde": True, "clip_mean": 0.0}),
    "tqc": (TQC, "vector", "torques", {}),
    "crossq": (CrossQ, "doubles", "torques", {"batch_norm_eps": 0.3}),
    "td3": (TD3, "vector", "torques", {}),
    "ddpg": (DDPG, "vector", "torques", {"net_arch": []}),
    "dqn": (DQN, "choice", "choice", {}),
    "qrdqn": (QRDQN, "vector", "choice", {"n_quantiles": 3}),
    "ars": (ARS, "vector", "torques", {}),
    "ars_linear": (ARS, "vector", "torques", {"policy": "LinearPolicy"}),
    "ars_squashed": (ARS, "vector", "torques", {"policy": "LinearPolicy", "squash_output": True}),
    "ars_discrete": (ARS, "vector", "choice", {"with_bias": False}),
    "many_ids": (PPO, "ids", "torques", {}),
    "cnn": (PPO, "camera", "torques", {"policy": "CnnPolicy"}),
    "own_cnns": (PPO, "planes", "torques", {"policy": "CnnPolicy", "share_features_extractor": False}),
    "td3_cnn": (TD3, "camera", "torques", {"policy": "CnnPolicy"}),
    "dqn_cnn": (DQN, "camera", "choice", {"policy": "CnnPolicy", "net_arch": []}),
    "unscaled_bytes": (PPO, "planes", "torques", FLOAT_CNN),
    "unit_image": (PPO, "unit_image", "torques", FLOAT_CNN),
    "float_pixels": (PPO, "float_pixels", "torques", FLOAT_CNN),
    "depth": (SAC, "depth", "torques", FLOAT_CNN),
    "flat_grid": (PPO, "grid", "torques", {}),
    "flat_floats": (PPO, "unit_table", "torques", {}),
    "dict": (PPO, "dict", "torques", {"policy": "MultiInputPolicy"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_greedy_actions_are_the_models(imported, case):
    kind, sees, does, arguments = CASES[case]
    model = model_of(kind, vector_of(sees, does), **arguments)
    assert_same_actions(model, imported(model, sees, does))


def renamed(*changes):
    """An `edit` that gives tensors their names in an older release, or drops those whose name becomes ""."""

    def edit(tensors, data):
        for pattern, name in changes:
            tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
        return {key: tensor for key, tensor in tensors.items() if key}

    return edit


OLD_NAMES = {
    "ppo": renamed(("policy_net.0", "shared_net.0"), ("policy_net.2", "policy_net.0")),
    "cnn": renamed(("^(pi|vf)_features.*", "")),
    "ars_linear": renamed(("action_net.0", "action_net")),
}


@pytest.mark.parametrize("case", OLD_NAMES)
def test_the_layouts_of_older_releases_are_read(imported, case):
    kind, sees, does, arguments = CASES[case]
    model = model_of(kind, vector_of(sees, does), **arguments)
    assert_same_actions(model, imported(model, sees, does, OLD_NAMES[case], "1.6.2"))


def test_an_old_ars_mlp_ends_in_tanh_even_without_squash_output(imported):
    model = model_of(ARS, vector_of(), squash_output=False)
    model.policy.action_net.append(torch.nn.Tanh())
    assert_same_actions(model, imported(model, version="1.6.2"))


class WithRelu(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, activation_fn=torch.nn.ReLU)


class ReLU(torch.nn.Softplus):
    pass


class FlattenExtractor(TheirExtractor):
    pass


REFUSED = {
    "policy class of its own": (PPO, "vector", "torques", {"policy": WithRelu}),
    "is recurrent": (RecurrentPPO, "vector", "torques", {"policy": "MlpLstmPolicy"}),
    "activation.*test_importing.ReLU": (PPO, "vector", "torques", {"activation_fn": ReLU}),
    "activation.*partial": (PPO, "vector", "torques", {"activation_fn": partial(torch.nn.LeakyReLU, 0.3)}),
    "extractor of its own": (PPO, "vector", "torques", {"features_extractor_class": FlattenExtractor}),
    "gSDE.*clip_mean": (SAC, "vector", "torques", {"use_sde": True}),
    "with no CNN": (PPO, "camera", "torques", {}),
    "actions from 0": (PPO, "vector", "shifted", {}),
    "observations from 0": (PPO, "shifted", "torques", {}),
    "would round": (PPO, "vector", "counts", {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_reproduced_is_refused_by_its_cause(imported, cause):
    kind, sees, does, arguments = REFUSED[cause]
    with pytest.raises(UsageError, match=cause):
        imported(model_of(kind, vector_of(sees, does), **arguments), sees, does)


def with_arguments(**arguments):
    return lambda tensors, data: data["policy_kwargs"].update(arguments) or tensors


EDITS = {
    "the tensor gate.weight": lambda tensors, data: tensors | {"gate.weight": torch.ones(3)},
    "the tensor mlp_extractor.policy_net.3": renamed(("policy_net.2", "policy_net.3")),
    "lacks the tensor action_net.bias": renamed(("action_net.bias", "")),
    "NaN": lambda tensors, data: tensors | {"action_net.bias": torch.full((2,), torch.nan)},
    "do not fit its spaces": lambda tensors, data: tensors | {"action_net.bias": torch.ones(3)},
    "dropout in its policy_kwargs": with_arguments(dropout=0.1),
    "squash_output without gSDE": with_arguments(squash_output=True),
    "not a whole model.*observation_space": lambda tensors, data: data.pop("observation_space") and tensors,
}


@pytest.mark.parametrize("cause", EDITS)
def test_every_tensor_and_argument_must_be_accounted_for(imported, cause):
    with pytest.raises(UsageError, match=cause):
        imported(model_of(PPO, vector_of()), edit=EDITS[cause])


@pytest.mark.parametrize(
    ("its", "sees", "does", "cause"),
    [
        ("vector", "vector", "choice", "another kind"),
        ("vector", "vector", "free", "low is"),
        ("vector", "offset", "torques", r"observes Box \[4\]"),
        ("vector", "dict", "torques", "the env gives .a: choice"),
        ("planes", "float_pixels", "torques", "uint8, and the env gives image"),
    ],
)
def test_another_env_is_refused(imported, its, sees, does, cause):
    model = model_of(PPO, vector_of(its), "CnnPolicy" if its == "planes" else "MlpPolicy")
    with pytest.raises(UsageError, match=cause):
        imported(model, sees, does)


def normalised(made, **options):
    """Under a `VecNormalize` that has seen some episodes, and is then frozen."""
    made = VecNormalize(made, **{"clip_obs": 1.5, "epsilon": 0.1} | options)
    made.seed(0)
    made.reset()
    for _ in range(30):
        made.step(np.zeros((1, 2)))
    made.training = False
    return made


STACKS = {
    "vector": lambda made: VecFrameStack(made, 4),
    "offset": lambda made: VecFrameStack(made, 4),
    "doubles": lambda made: normalised(VecFrameStack(made, 4)),
    "counts": lambda made: normalised(VecFrameStack(made, 4)),
    "camera": lambda made: VecFrameStack(made, 4),
    "planes": lambda made: VecFrameStack(made, 4),
    "grid": lambda made: VecFrameStack(made, 4),
    "depth": lambda made: VecFrameStack(normalised(made), 4, channels_order="first"),
    "boxes": lambda made: VecFrameStack(normalised(made, norm_obs_keys=["z", "a"]), 4),
    "choice": lambda made: DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(made.envs[0], 4)]),
    "free": lambda made: DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(made.envs[0], 4)]),
}


@pytest.mark.parametrize("sees", STACKS)
def test_a_frame_stack_takes_the_same_actions_from_an_episodes_first_step(imported, sees):
    cnn = {"policy": "CnnPolicy"}
    arguments = {"camera": cnn, "planes": cnn, "depth": FLOAT_CNN, "boxes": {"policy": "MultiInputPolicy"}}
    model = model_of(PPO, STACKS[sees](vector_of(sees)), **arguments.get(sees, {}))
    assert_same_actions(model, imported(model, sees, env={"frame_stack": 4}), steps=12)


def test_an_atari_model_is_padded_as_vec_frame_stack_pads(tmp_path):
    game = "ale_py:PongNoFrameskip-v4"
    screens = gym.wrappers.TransformObservation(Spaces(), None, Box(0, 255, (84, 84, 1), np.uint8))
    screens.action_space = Discrete(6)
    model = model_of(PPO, VecFrameStack(DummyVecEnv([lambda: screens]), 4), "CnnPolicy")
    model.save(tmp_path / "model.zip")
    agent = rollcast.import_model(tmp_path / "model.zip", game)
    assert (agent.config.env.frame_stack, agent.config.env.frame_padding) == (4, "zeros")
    stacks = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    theirs = model.policy.get_distribution(torch.from_numpy(stacks)).log_prob(torch.zeros(8))
    ours = agent.module.log_prob(agent.tensors(stacks), torch.zeros(8, 1))
    torch.testing.assert_close(ours, theirs)


def test_a_stack_is_asked_for_where_the_zip_leaves_it_open(imported):
    with pytest.raises(UsageError, match=r"set env\.frame_stack=3"):
        imported(model_of(PPO, VecFrameStack(vector_of(), 3)))
    with_channel = DummyVecEnv([lambda: gym.wrappers.ReshapeObservation(Spaces("grey"), (40, 36, 1))])
    model = model_of(PPO, VecFrameStack(with_channel, 3), "CnnPolicy")
    with pytest.raises(UsageError, match=r"env\.frame_padding=zeros"):
        imported(model, "grey", env={"frame_stack": 3})
    assert_same_actions(model, imported(model, "grey", env={"frame_stack": 3, "frame_padding": "zeros"}))


def test_a_flattened_stack_of_gymnasiums_is_not_taken_for_vec_frame_stack(imported):
    flat = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(Spaces("torques"), 3))
    model = model_of(PPO, flat)
    with pytest.raises(UsageError, match=r"how its frames were stacked"):
        imported(model, "torques", env={"frame_stack": 3})
    assert_same_actions(model, imported(model, "torques", env={"frame_stack": 3, "frame_padding": "first"}))


def test_the_export_of_a_stack_names_its_padding(imported, tmp_path):
    model = model_of(PPO, VecFrameStack(vector_of("torques"), 2))
    printed = export_onnx(imported(model, "torques", env={"frame_stack": 2}), tmp_path / "p.onnx")
    assert "first observation with zeros" in printed


@pytest.mark.parametrize("stacks_first", [True, False])
def test_a_normalised_stack_is_the_same_in_evaluation_and_in_further_training(
    imported, tmp_path, stacks_first
):
    made = vector_of()
    made = normalised(VecFrameStack(made, 3)) if stacks_first else VecFrameStack(normalised(made), 3)
    model = model_of(PPO, made)
    model.num_timesteps = 1000
    file = imported(model, env={"frame_stack": 3})

    def episode(seed):
        """The model's greedy actions."""
        made.seed(seed)
        seen, actions = made.reset(), []
        for _ in range(Spaces.length):
            actions.append(model.predict(seen, deterministic=True)[0][0])
            seen = made.step(actions[-1][None])[0]
        return np.array(actions)

    seed = int(stream(0, Purpose.EVALUATION, 0).integers(2**31, size=2)[0])
    assert rollcast.evaluate(file, episodes=1, seed=0).returns == [
        pytest.approx(episode(seed).sum(), abs=1e-3)
    ]

    settings = f"init_from={file}", "env.count=1", "rollout.horizon=8", "ppo.lr=0", "policy.compile=false"
    run = LocalRun(tmp_path / "run", ENV, *settings)
    fragments = run.collect()
    stacks = Horizon(run.config, run.spec, fragments).observations[0][: Spaces.length, 0].reshape(-1, 3, 4)
    run.update(fragments)
    run.stop(1)
    LocalRun(tmp_path / "run", ENV, *settings).finish(1)
    actions = rollcast.load(tmp_path / "run").act_batch(stacks)[0]
    np.testing.assert_allclose(actions, episode(int(fragments[0].seeds[0])), atol=1e-3)


def test_a_normaliser_needs_trust_and_the_result_exports(tmp_path):
    normaliser = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), clip_obs=1.5)
    model = model_of(PPO, normaliser)
    seen = np.random.default_rng(0).normal(1, 3, (100, 3)).astype(np.float32)
    normaliser.obs_rms.update(seen * np.arange(1, 4) / 4)
    model.save(tmp_path / "model.zip")
    normaliser.save(tmp_path / "n.pkl")
    with pytest.raises(UsageError, match=r"is a pickle.*--trust"):
        rollcast.import_model(tmp_path / "model.zip", "Pendulum-v1", normaliser=tmp_path / "n.pkl")
    flags = "--env Pendulum-v1 --normaliser n.pkl --out p.safetensors --trust"
    assert command("import", "model.zip", *flags.split(), cwd=tmp_path).returncode == 0
    file = tmp_path / "p.safetensors"
    theirs = model.predict(normaliser.normalize_obs(seen), deterministic=True)[0]
    np.testing.assert_allclose(rollcast.load(file).act_batch(seen)[0], theirs, atol=1e-4)
    assert "output action" in export_onnx(file, tmp_path / "p.onnx")


def test_a_normaliser_that_was_pickled_under_gym_needs_no_gym(imported, tmp_path, monkeypatch):
    model = model_of(PPO, normalised(vector_of()))
    pickled = pickle.dumps(model.get_env(), protocol=3).replace(b"cgymnasium.", b"cgym.")
    assert b"cgym.spaces.box" in pickled
    (tmp_path / "old.pkl").write_bytes(pickled.replace(b"numpy._core", b"numpy.core"))
    monkeypatch.setitem(sys.modules, "gym", None)
    assert_same_actions(model, imported(model, normaliser=tmp_path / "old.pkl", trust=True))


class Squashing(VecNormalize):
    def normalize_obs(self, obs):
        return np.tanh(obs)


@pytest.mark.parametrize(
    ("sees", "wrap", "cause"),
    [
        ("vector", Squashing, "Squashing, and only VecNormalize itself"),
        ("boxes", partial(VecNormalize, norm_obs_keys=["z"]), "only some of its Boxes"),
        ("boxes", VecNormalize, "VecNormalize of images"),
        ("counts", lambda made: VecFrameStack(VecNormalize(made), 2), "dtype cannot hold"),
    ],
)
def test_a_normaliser_that_is_not_reproduced_is_refused(imported, sees, wrap, cause):
    model = model_of(PPO, wrap(vector_of(sees)), "MultiInputPolicy" if sees == "boxes" else "MlpPolicy")
    with pytest.raises(UsageError, match=cause):
        imported(model, sees, env={"frame_stack": 2 if sees == "counts" else 1})


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_wrapper_that_scaled_the_observations_must_be_named(imported):
    for sees in ("vector", "free_doubles"):
        with pytest.raises(UsageError, match="NormalizeObservation"):
            imported(model_of(PPO, gym.wrappers.NormalizeObservation(Spaces(sees))), sees)
    model = model_of(PPO, gym.wrappers.RescaleObservation(Spaces(), -1.0, 1.0))
    with pytest.raises(UsageError, match=r"env\.wrappers"):
        imported(model)
    wrapper = {"name": "gymnasium.wrappers:RescaleObservation", "min_obs": -1.0, "max_obs": 1.0}
    assert_same_actions(model, imported(model, env={"wrappers": [wrapper]}))
    assert imported(model, normaliser=False).exists()


def test_a_normaliser_of_large_doubles_keeps_their_digits(imported):
    model = model_of(PPO, VecFrameStack(made := normalised(vector_of("far")), 2))
    made.obs_rms.mean, made.obs_rms.var = np.full(2, 5.4e6 + 0.3), np.full(2, 0.1)
    assert_same_actions(model, imported(model, "far", env={"frame_stack": 2}))


def test_a_model_that_was_trained_under_vec_normalize_needs_its_file(imported):
    model = model_of(A2C, VecNormalize(vector_of(), norm_obs=False)).learn(5)
    with pytest.raises(UsageError, match=r"was trained under VecNormalize.*--normaliser"):
        imported(model, normaliser=None)
    assert_same_actions(model, imported(model))
    assert_same_actions(model, imported(model, normaliser=False))
    imported(model_of(A2C, vector_of()).learn(5))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(SAC, "Pendulum-v1"), (DQN, "CartPole-v1"), (DQN, "MountainCar-v0"), (TD3, "InvertedPendulum-v5")],
)
def test_an_off_policy_model_is_told_apart_by_its_last_observations(tmp_path, kind, name):
    made = DummyVecEnv([lambda: gym.make(name)])
    model_of(kind, made).learn(4).save(tmp_path / "plain.zip")
    rollcast.import_model(tmp_path / "plain.zip", name)
    model_of(kind, VecNormalize(made)).learn(4).save(tmp_path / "normalised.zip")
    with pytest.raises(UsageError, match="trained under VecNormalize"):
        rollcast.import_model(tmp_path / "normalised.zip", name)


def test_an_off_policy_model_that_proves_nothing_is_asked_about(imported):
    model = model_of(SAC, vector_of()).learn(4)
    with pytest.raises(UsageError, match=r"does not show whether.*--no-normaliser"):
        imported(model)
    assert_same_actions(model, imported(model, normaliser=False))
    imported(model_of(SAC, vector_of("planes"), "CnnPolicy").learn(4), "planes")
    partly = VecNormalize(vector_of("pair"), norm_obs_keys=["z"])
    with pytest.raises(UsageError, match="trained under VecNormalize"):
        imported(model_of(SAC, partly, "MultiInputPolicy").learn(4), "pair", normaliser=None)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_the_zip_is_run(imported, tmp_path):
    model, mark = model_of(SAC, vector_of()).learn(4), tmp_path / "ran"

    def trapped(tensors, data):
        for entry in data.values():
            if isinstance(entry, dict) and ":serialized:" in entry:
                entry[":serialized:"] = base64.b64encode(pickle.dumps(Trap(mark))).decode()
        return tensors

    with pytest.raises(UsageError, match="does not show"):
        imported(model, edit=trapped)
    imported(model, edit=trapped, normaliser=False)
    with pytest.raises(UsageError, match="more than tensors"):
        imported(model, edit=lambda tensors, data: {"x": Trap(mark)})
    assert not mark.exists()
    with pytest.raises(UsageError, match=r"rollcast import .*model\.zip"):
        rollcast.load(tmp_path / "model.zip")
