"""`rollcast import`, against Stable-Baselines3 itself."""

import base64
import io
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rollcast
from rollcast.results.export import export_onnx
from rollcast_proto.errors import UsageError
from tests.support import envs
from tests.support.cluster import rollcast as command
from tests.support.envs import env


class Camera(envs.Base):
    def __init__(self, box=False, nested=False):
        self.action_space = gym.spaces.Box(-3, 1, (2,)) if box else gym.spaces.Discrete(5)
        picture = gym.spaces.Box(0, 255, (44, 52, 3), np.uint8)
        parts = [("z", gym.spaces.Box(-1, 1, (2,))), ("camera", picture), ("a", gym.spaces.Discrete(3))]
        self.observation_space = gym.spaces.Dict(parts) if nested else picture

    def observe(self):
        return self.observation_space.sample()


CAMERA = f"{__name__}:Camera"
CASES = {
    "ppo": (sb3.PPO, "Pendulum-v1", {}, {}),
    "a2c": (
        sb3.A2C,
        "Acrobot-v1",
        {},
        {"net_arch": {"pi": [8, 9, 10], "vf": [3]}, "activation_fn": torch.nn.ELU},
    ),
    "sac": (sb3.SAC, "Pendulum-v1", {}, {"net_arch": {"pi": [24], "qf": [8]}}),
    "dqn": (sb3.DQN, "Taxi-v4", {}, {}),
    "bits": (sb3.PPO, env("Cue"), {"observation": "float64", "action": "multi_binary"}, {"net_arch": []}),
    "ppo_cnn": (sb3.PPO, CAMERA, {}, {"net_arch": [16]}),
    "sac_cnn": (sb3.SAC, CAMERA, {"box": True}, {}),
    "dqn_cnn": (sb3.DQN, CAMERA, {}, {"features_extractor_kwargs": {"features_dim": 32}}),
    "dict": (sb3.PPO, CAMERA, {"box": True, "nested": True}, {}),
}


def model_of(kind, made, **arguments):
    space = made.observation_space
    policy = "MultiInput" if isinstance(space, gym.spaces.Dict) else "Cnn" if len(space.shape) == 3 else "Mlp"
    small = {} if kind in (sb3.PPO, sb3.A2C) else {"buffer_size": 10}
    model = kind(f"{policy}Policy", made, policy_kwargs=arguments, seed=0, **small)
    with torch.no_grad():  # so that the actions follow the observations
        for parameter in model.policy.parameters():
            parameter.normal_(0, 1.5 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.01)
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_greedy_actions_are_the_models(tmp_path, case):
    kind, name, kwargs, arguments = CASES[case]
    own = {CAMERA: Camera, env("Cue"): envs.Cue}
    made = own[name](**kwargs) if name in own else gym.make(name)
    model = model_of(kind, made, **arguments)
    model.save(tmp_path / "model.zip")
    rollcast.import_model(tmp_path / "model.zip", name, tmp_path / "p", config={"env": {"kwargs": kwargs}})
    agent = rollcast.load(tmp_path / "p")
    made.observation_space.seed(0)
    seen = [made.observation_space.sample() for _ in range(40)]
    theirs = np.array([model.predict(x, deterministic=True)[0] for x in seen])
    np.testing.assert_allclose([agent.act(x)[0] for x in seen], theirs, atol=1e-4)
    assert len(np.unique(theirs)) > 1


def test_a_normaliser_needs_trust_and_the_result_evaluates_exports_and_trains_on(tmp_path, local):
    stacked = VecFrameStack(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), 2)
    normaliser = VecNormalize(stacked, clip_obs=1.5)
    model = model_of(sb3.PPO, normaliser)
    seen = np.random.default_rng(0).normal(1, 3, (100, 6)).astype(np.float32)
    normaliser.obs_rms.update(seen * np.arange(1, 7) / 4)
    model.save(tmp_path / "model.zip")
    normaliser.save(tmp_path / "n.pkl")
    with pytest.raises(UsageError, match=r"is a pickle.*--trust"):
        rollcast.import_model(tmp_path / "model.zip", "Pendulum-v1", normaliser=tmp_path / "n.pkl")
    flags = "--env Pendulum-v1 --set env.frame_stack=2 --normaliser n.pkl --out p.safetensors --trust"
    assert command("import", "model.zip", *flags.split(), cwd=tmp_path).returncode == 0
    file = tmp_path / "p.safetensors"
    theirs = model.predict(normaliser.normalize_obs(seen), deterministic=True)[0]
    np.testing.assert_allclose(rollcast.load(file).act_batch(seen.reshape(-1, 2, 3))[0], theirs, atol=1e-4)
    assert rollcast.evaluate(file, episodes=1).lengths == [200]
    assert "output action" in export_onnx(file, tmp_path / "p.onnx")
    assert local("Pendulum-v1", f"init_from={file}", "steps=1").finish()["status"] == "finished"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_the_zip_is_run_and_misfits_are_refused(tmp_path):
    file, mark = tmp_path / "model.zip", tmp_path / "ran"
    model_of(sb3.PPO, gym.make("Pendulum-v1")).save(file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def rewritten(changes):
        with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
            for name, content in (members | changes).items():
                archive.writestr(name, content)
        return tmp_path / "other.zip"

    data = json.loads(members["data"])
    for entry in data.values():
        if isinstance(entry, dict) and ":serialized:" in entry:
            entry[":serialized:"] = base64.b64encode(pickle.dumps(Trap(mark))).decode()
    assert rollcast.import_model(rewritten({"data": json.dumps(data)}), "Pendulum-v1").spec.continuous == 1
    torch.save({"x": Trap(mark)}, weights := io.BytesIO())
    with pytest.raises(UsageError, match="more than tensors"):
        rollcast.import_model(rewritten({"policy.pth": weights.getvalue()}), "Pendulum-v1")
    assert not mark.exists()

    for other, words in [("CartPole-v1", "another kind"), ("MountainCarContinuous-v0", "low is")]:
        with pytest.raises(UsageError, match=words):
            rollcast.import_model(file, other)
    with pytest.raises(UsageError, match=r"rollcast import .*model\.zip"):
        rollcast.load(file)
