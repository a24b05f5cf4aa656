"""The `dqn` table."""

from pydantic import Field

import rollcast


class DqnSettings(rollcast.OffPolicySettings):
    n_step: int = Field(3, ge=1, le=10_000, description="Rewards that are summed before a target bootstraps.")
    batch: int = Field(128, ge=1, description="Transitions per gradient step.")
    buffer: int = Field(100_000, ge=1, description="Transitions kept.")
    updates_per_step: float = Field(0.5, gt=0, le=10_000, description="Gradient steps per env step.")
    lr: float = Field(rollcast.Linear(1e-3, 0.0), ge=0, description="Adam's learning rate.")
    epsilon: float = Field(
        rollcast.Linear(1.0, 0.02, fraction=0.15), ge=0, le=1, description="The chance of a uniform action."
    )
    target_every: int = Field(100, ge=1, description="Gradient steps between copies to the target network.")
    double: bool = Field(
        True, description="The trained network picks the next action, and the target values it."
    )
    dueling: bool = Field(True, description="Learn a state's value and each action's advantage apart.")
    max_grad_norm: float = Field(10.0, gt=0, description="The gradient is scaled down to this norm.")
    prior: bool = Field(
        False, description="Keep the actor from `--init-from` beside the Q-network, to prefer its actions."
    )
    critic_warmup: int = Field(0, ge=0, description="With `prior`, the first steps, in which it acts alone.")
    anchor: float = Field(
        0.0, ge=0, description="The margin, in mean TD errors, that overrides the starting policy's action."
    )
