"""Defaults by family of env. Each layer lists only what differs from those under it."""

from rollcast_config.settings import merge
from rollcast_proto.config import Config, Settings
from rollcast_proto.spaces import EnvSpec

NEW_RUN: Settings = {"policy": {"scale_actions": True, "convolve_floats": True}}
"""Where new runs differ from a key's default, which is what runs did before the key existed."""

ANY_ENV: Settings = {"env": {"group_size": 2}}  # it may be slow, so let it spread over many cores

CLASSIC: Settings = {
    "steps": 100_000,
    "env": {"group_size": 16},
    "ppo": {"epochs": 10, "lr": 2e-3, "gae_lambda": 0.98, "entropy_coef": 0.0},
    "sac": {"lr": 1e-3},
}

MUJOCO: Settings = {
    "steps": 1_000_000,
    "env": {"count": 8, "group_size": 8},
    "rollout": {"horizon": 128},
    "ppo": {"epochs": 10, "lr": 6e-4, "gae_lambda": 0.97},
    "sac": {"warmup_steps": 5000},
}

CONTINUOUS: Settings = {"ppo": {"entropy_coef": 0.0}}

PIXELS: Settings = {"steps": 1_000_000, "policy": {"hidden": [512]}, "ppo": {"epochs": 4, "lr": 5e-4}}

ATARI: Settings = {
    "steps": 10_000_000,
    "env": {"group_size": 4, "frame_stack": 4},
    "policy": {"normalize_pixels": True},
    "ppo": {"epochs": 3, "normalize_reward": False},
}

MEMORY: Settings = {"rollout": {"horizon": 32}}

OWN_NETWORK: Settings = {"policy": {"normalize_pixels": False}}

OFF_POLICY: Settings = {
    "env": {"count": 4},
    "rollout": {"horizon": 16},
    "policy": {"hidden": [256, 256], "normalize_obs": False},
}

FAMILIES = {"classic": CLASSIC, "mujoco": MUJOCO, "atari": ATARI}


def preset(asked: Config, spec: EnvSpec) -> Settings:
    """The defaults for this env, given the algorithm and the network that the user asked for."""
    return merge(
        ANY_ENV,
        CONTINUOUS if not spec.choices else {},
        PIXELS if asked.convolves(spec) else {},
        FAMILIES.get(spec.family, {}),
        MEMORY if asked.policy.recurrent != "none" else {},
        OWN_NETWORK if asked.policy.factory else {},
        OFF_POLICY if asked.algo != "ppo" else {},
    )
