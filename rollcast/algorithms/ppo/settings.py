"""The `ppo` table."""

from typing import Literal

from pydantic import Field

from rollcast_config.algorithms import AlgorithmSettings, Linear


class PpoSettings(AlgorithmSettings):
    epochs: int = Field(8, ge=1)
    """The number of passes over each horizon."""
    minibatch: int = Field(256, ge=1)
    """The minibatch size in steps. For a recurrent policy, it is rounded down to whole sequences."""
    lr: float = Field(1e-3, ge=0)
    """Adam's learning rate."""
    anneal_lr: bool = True
    """Anneal the learning rate linearly to 0 over the run, unless `lr` has its own schedule."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The λ of generalised advantage estimation (GAE)."""
    deadline_baseline: bool = False
    """With `policy.robust_scaling`, allow for [a hidden deadline](built-in.md#a-hidden-deadline)."""
    recompute_every: int = Field(0, ge=0)
    """The interval at which advantages and value targets are recomputed, in epochs. 0 means never."""
    clip: float = Field(0.2, gt=0)
    """The clip range: how far the probability ratio may move from 1."""
    target_kl: float | None = Field(None, gt=0)
    """Stop an update early once a minibatch's `approx_kl` exceeds 1.5 times this value."""
    steady_kl: float = Field(0.0, ge=0)
    """The learning rate is lowered while updates end with an `approx_kl` above this value. 0 means never."""
    novelty: float = Field(0.0, ge=0)
    """The initial weight of [the novelty bonus](built-in.md#exploration), relative to the reward."""
    novelty_steps: int = Field(0, ge=0)
    """The env steps over which `novelty` decays to 0. The default is 40% of the run, up to 120,000."""
    std_speed: float = Field(1.0, ge=1)
    """How many times faster than other weights the standard deviations learn. Short runs default to more."""
    entropy_coef: float = Field(0.01, ge=0)
    """The weight of the entropy bonus."""
    value_coef: float = Field(0.5, ge=0)
    """The weight of the value loss, which is a mean squared error."""
    saturation_coef: float = Field(0.0, ge=0)
    """The weight of a penalty on a policy that can no longer explore: on means beyond the action bounds, and
    on discrete actions with under 0.2% of the uniform probability."""
    max_grad_norm: float = Field(0.5, gt=0)
    """The norm to which gradients are clipped."""
    normalize_reward: bool = True
    """Without `policy.robust_scaling`, divide rewards by the discounted return's standard deviation."""
    value_target: Literal["gae", "return"] = "gae"
    """The critic's target: `gae` for advantage plus value, or `return` for the bootstrapped discounted
    return."""
    critic_warmup: int = Field(0, ge=0)
    """The number of initial env steps in which only the critic trains. A preset's value is raised to four
    updates, and capped at a quarter of the run."""
    anchor: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the starting policy."""
    start_entropy: float = Field(1.0, ge=0.25, le=1)
    """With `critic_warmup`, the initial logits are scaled until their entropy is between 0.1 and this share
    of the maximum."""
    imitation_lr: float = Field(Linear(1e-3, 0.0, fraction=0.5), ge=0)
    """With `data`, the learning rate of the behaviour cloning steps in each update."""
