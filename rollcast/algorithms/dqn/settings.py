"""The `dqn` table."""

from pydantic import Field

import rollcast


class DqnSettings(rollcast.OffPolicySettings):
    n_step: int = Field(3, ge=1, le=10_000)
    batch: int = Field(128, ge=1)
    buffer: int = Field(100_000, ge=1)
    updates_per_step: float = Field(0.5, gt=0, le=10_000)
    lr: float = Field(rollcast.Linear(1e-3, 0.0), ge=0)
    """Adam's learning rate."""
    epsilon: float = Field(rollcast.Linear(1.0, 0.02, fraction=0.15), ge=0, le=1)
    """The probability of a uniformly random action, in ε-greedy exploration."""
    target_every: int = Field(100, ge=1)
    """The interval between copies to the target network, in gradient steps."""
    double: bool = True
    """Use double Q-learning: the online network picks the next action, and the target network values it."""
    dueling: bool = True
    """Use a dueling head, with separate outputs for the state's value and the advantages."""
    max_grad_norm: float = Field(10.0, gt=0)
    """The norm to which gradients are clipped."""
    prior: bool = False
    """Keep the actor from `--init-from` beside the Q-network, and prefer its actions."""
    critic_warmup: int = Field(0, ge=0)
    """With `prior`, the number of initial env steps in which the starting policy alone chooses actions."""
    anchor: float = Field(0.0, ge=0)
    """The margin, in mean TD errors, that overrides the starting policy's action."""
