"""PPO's default hyperparameters: its presets, and the values that follow from other settings."""

from rollcast_config.algorithms import Linear
from rollcast_config.resolve import MANY_ENVS
from rollcast_config.settings import merge
from rollcast_learner.algorithms.base import Presets
from rollcast_proto.config import Config, Settings

MANY_ENVS_MINIBATCHES = 16
MANY_ENVS_EPOCHS = 5
FINE_TUNING_HORIZON = 128
MIN_WARMUP_UPDATES = 4
NOVELTY_SHARE, MAX_NOVELTY_STEPS, MIN_NOVELTY_UPDATES = 0.4, 120_000, 8
STICKY_FACTOR = 1.25
SHORT_RUN = 50_000
"""A run of at most this many steps has no time to unlearn what the novelty bonus has taught it."""
STD_STEPS, MAX_STD_SPEED = 300_000, 10
"""In a run of `STD_STEPS`, a standard deviation has time to shrink as far as a task needs."""

_ROBUST = {
    "policy": {"robust_scaling": True},
    "ppo": {"lr": 1.5e-3, "gae_lambda": 0.9, "saturation_coef": 0.1, "deadline_baseline": True},
}

PRESETS: Presets = {
    "continuous": {"ppo": {"entropy_coef": 0.0}},
    "low_dimensional": merge(_ROBUST, {"ppo": {"novelty": 1.0}}),
    # With many inputs, their noise would drown the first layer, and every observation would be novel.
    "high_dimensional": merge(_ROBUST, {"policy": {"full_gain_inputs": 12}, "ppo": {"steady_kl": 0.03}}),
    "many_actions": {  # their noise adds up, and so do their changes in an update
        "policy": {"initial_std": 0.4},
        "ppo": {"lr": 5e-4, "epochs": 10, "recompute_every": 2},
    },
    "long_run": {"rollout": {"horizon": 128}},  # envs are in phase, so this covers more of an episode
    "items": {"env": {"count": 64}, "rollout": {"horizon": 32}, "ppo": {"epochs": 4, "lr": 1e-3}},
    "pictures": {"ppo": {"epochs": 4, "lr": 5e-4}},
    "atari": {"ppo": {"epochs": 3, "normalize_reward": False}},
    "robot": {"policy": {"initial_std": 0.6}, "ppo": {"epochs": 3, "lr": 2e-3}},
    "machine": {"ppo": {"novelty": 0.0}},
    "together": {"ppo": {"epochs": 5, "minibatch": 768, "gamma": 0.95, "gae_lambda": 0.8}},
    "turns": {"ppo": {"epochs": 4, "minibatch": 512}},
    "board": {"ppo": {"lr": 2e-3, "entropy_coef": 0.15, "normalize_reward": False}},
    "pictures_on_gpu": {"env": {"count": 64}},
    "memory": {"rollout": {"horizon": 32}},
    "long_memory": {"rollout": {"horizon": 128}, "ppo": {"minibatch": 512}},
    "fine_tuning": {
        "policy": {"noise_hold": 1},
        "ppo": {
            "lr": 3e-4,
            "target_kl": 0.01,
            "novelty": 0.0,
            "critic_warmup": 8000,
            "anchor": Linear(0.5, 0.0),
            "entropy_coef": 0.0,
            "saturation_coef": 0.0,
        },
    },
    "live": {
        "rollout": {"horizon": 256},
        "ppo": {"anneal_lr": False, "lr": 1e-3, "minibatch": 64, "epochs": 4, "novelty": 0.0},
    },
}


def derived_settings(config: Config) -> Settings:
    ppo, rollout = config.ppo, {}
    own = _batch_sizes(config)
    warmup = ppo.critic_warmup and max(ppo.critic_warmup, MIN_WARMUP_UPDATES * config.horizon_steps)
    own["critic_warmup"] = min(warmup, config.steps // 4)
    exploring = min(round(NOVELTY_SHARE * config.steps), MAX_NOVELTY_STEPS)
    if ppo.novelty and config.steps > SHORT_RUN and exploring >= MIN_NOVELTY_UPDATES * config.horizon_steps:
        own["novelty_steps"] = exploring
        rollout["sticky_steps"] = round(STICKY_FACTOR * exploring)
    if config.rollout.lag > 1 and not isinstance(ppo.clip, Linear):
        # The policy takes lag + 1 updates before it sees the effect of the first, and would overshoot.
        own["clip"] = ppo.clip * 2 / (config.rollout.lag + 1)
    if config.policy.robust_scaling and not config.init_from:
        own["std_speed"] = min(max(STD_STEPS / config.steps, 1.0), MAX_STD_SPEED)
    any_horizon_fits = config.policy.recurrent == "none" and not config.rollout.whole_episodes
    if config.init_from and any_horizon_fits and not config.live and config.env.count <= MANY_ENVS:
        rollout["horizon"] = max(config.rollout.horizon, FINE_TUNING_HORIZON)
    return {"ppo": own} | ({"rollout": rollout} if rollout else {})


def _batch_sizes(config: Config) -> Settings:
    minibatch, epochs = min(config.ppo.minibatch, config.horizon_steps), config.ppo.epochs
    if config.env.count > MANY_ENVS:
        minibatch = max(minibatch, config.horizon_steps // MANY_ENVS_MINIBATCHES)
        epochs = min(epochs, MANY_ENVS_EPOCHS)
    if config.policy.recurrent != "none":
        minibatch = max(minibatch, config.rollout.horizon)
    return {"minibatch": minibatch, "epochs": epochs}
