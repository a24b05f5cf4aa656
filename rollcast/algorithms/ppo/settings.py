"""The `ppo` table."""

from typing import Literal

from pydantic import Field

from rollcast_config.algorithms import AlgorithmSettings, Linear


class PpoSettings(AlgorithmSettings):
    epochs: int = Field(8, ge=1, description="Passes over each horizon.")
    minibatch: int = Field(
        256, ge=1, description="Steps per gradient step; with memory, rounded down to whole sequences."
    )
    lr: float = Field(1e-3, ge=0, description="Adam's learning rate.")
    anneal_lr: bool = Field(
        True, description="Lower `lr` in a line, to 0 at `steps`, unless it has a schedule of its own."
    )
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="GAE's λ.")
    recompute_every: int = Field(
        0,
        ge=0,
        description="Epochs after which the latest critic gives new advantages and targets; 0 is never.",
    )
    clip: float = Field(0.2, gt=0, description="How far the probability ratio may move from 1.")
    target_kl: float | None = Field(
        None, gt=0, description="End an update once a minibatch's `approx_kl` is past 1.5 times this."
    )
    steady_kl: float = Field(
        0.0,
        ge=0,
        description="The learning rate is lowered while updates end with a higher `approx_kl`; 0 is never.",
    )
    novelty: float = Field(
        0.0,
        ge=0,
        description="The first weight of the bonus for novel observations, as a multiple of the reward's.",
    )
    novelty_steps: int = Field(
        0,
        ge=0,
        description="The steps over which `novelty` fades to 0. Unset, 40% of the run, up to 120,000.",
    )
    std_speed: float = Field(
        1.0,
        ge=1,
        description="How many times faster than the other weights the standard deviations learn. "
        "Unset, more in a short run.",
    )
    entropy_coef: float = Field(0.01, ge=0, description="The weight of the entropy bonus.")
    value_coef: float = Field(0.5, ge=0, description="The weight of the value loss, a mean squared error.")
    saturation_coef: float = Field(
        0.0,
        ge=0,
        description="The weight of a penalty on means past their bounds, and on all but excluded options.",
    )
    max_grad_norm: float = Field(0.5, gt=0, description="The gradient is scaled down to this norm.")
    normalize_reward: bool = Field(
        True,
        description="Without `policy.robust_scaling`, divide rewards by the discounted return's deviation.",
    )
    value_target: Literal["gae", "return"] = Field(
        "gae",
        description="`gae`: advantage plus value. `return`: the discounted return, bootstrapped at the end.",
    )
    critic_warmup: int = Field(0, ge=0, description="The first steps, in which the critic trains alone.")
    anchor: float = Field(0.0, ge=0, description="The weight of the KL divergence from the first policy.")
    start_entropy: float = Field(
        1.0,
        ge=0.25,
        le=1,
        description="With `critic_warmup`, the first logits are scaled until the entropy lies between a "
        "tenth and this share of a uniform choice's.",
    )
    imitation_lr: float = Field(
        Linear(1e-3, 0.0, fraction=0.5),
        ge=0,
        description="With `data`, the learning rate at which each update also clones its actions.",
    )
