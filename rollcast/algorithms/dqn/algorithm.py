"""Deep Q-learning (Mnih et al. 2015), with double, dueling and n-step targets."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import rollcast
from rollcast.algorithms.dqn.policy import QPolicy, best_allowed
from rollcast.algorithms.dqn.settings import DqnSettings

IMITATION_MARGIN = 0.8


def q_target(
    rewards: Tensor, discounts: Tensor, choosing_q: Tensor, target_q: Tensor, masks: Tensor | None
) -> Tensor:
    """r + γⁿ·Q_target(s′, argmax_a Q_choosing(s′, a)), over the allowed actions (van Hasselt et al. 2016).

    The Q-values and masks are [B, A], and the rest is [B].
    """
    return rewards + discounts * target_q.gather(1, best_allowed(choosing_q, masks)).squeeze(1)


class DQN(rollcast.OffPolicy):
    """Deep Q-learning for one Discrete action, with double Q-learning, a dueling head and n-step returns.

    Its hyperparameters are in the config table `dqn`. Override `loss` to add a term, or `evaluate` to edit a
    batch before the networks see it.
    """

    Settings = DqnSettings
    presets: ClassVar[dict[str, Any]] = {
        "any": {
            "env": {"count": 8},
            "policy": {
                "hidden": [128, 128],
                "layer_norm": True,
                "normalize_obs": True,
                "robust_scaling": True,
            },
        },
        "pictures": {
            "policy": {"layer_norm": False},
            "dqn": {"lr": 2.5e-4, "batch": 32, "updates_per_step": 0.25, "target_every": 250},
        },
        "atari": {
            "policy": {"normalize_obs": False, "normalize_pixels": False, "robust_scaling": False},
            "dqn": {
                "lr": 1e-4,
                "buffer": 1_000_000,
                "warmup_steps": 20_000,
                "target_every": 2000,
                "epsilon": {"start": 1.0, "end": 0.01, "fraction": 0.1},
            },
        },
        "robot": {"policy": {"hidden": [128, 128]}},
        "goals": {"dqn": {"gamma": 0.9}},
        "memory": {"dqn": {"updates_per_step": 0.25}},
        "own_network": {"policy": {"normalize_obs": False}},
        "fine_tuning": {
            "dqn": {
                "prior": True,
                "epsilon": {"start": 0.1, "end": 0.02, "fraction": 0.5},
                "critic_warmup": 8000,
                "lr": {"start": 5e-4, "end": 0.0},
                "anchor": {"start": 4.0, "end": 1.5},
            }
        },
        "live": {
            "dqn": {
                "lr": 1e-3,
                "epsilon": {"start": 0.2, "end": 0.01, "fraction": 1e-9},
                "warmup_steps": 64,
                "updates_per_step": 0.125,
            }
        },
    }
    columns = ("q_loss", "mean_q", "epsilon", "lr")
    network_keys = ("dqn.dueling",)
    policy: QPolicy

    @classmethod
    def make_policy(cls, config: rollcast.Config, spec: rollcast.EnvSpec) -> rollcast.Policy:
        return QPolicy(config, spec)

    @classmethod
    def check(cls, config: rollcast.Config, spec: rollcast.EnvSpec) -> None:
        if spec.continuous or len(spec.choices) > 1:
            raise rollcast.UsageError(
                f"{config.algo} needs one Discrete action, but this env has "
                f"{', '.join(map(str, spec.action))}. Use --algo sac or ppo."
            )
        if config.policy.critic_only or config.policy.central_critic:
            raise rollcast.UsageError(
                f"{config.algo} acts with its critic, which therefore cannot have inputs of its own. "
                "Set policy.critic_only=[] and policy.central_critic=false, or use --algo sac or ppo."
            )
        if config.dqn.prior and not config.init_from:
            raise rollcast.UsageError("dqn.prior keeps the actor from --init-from. Give one, or unset it.")
        super().check(config, spec)

    def setup(self) -> None:
        super().setup()
        self.target = copy.deepcopy(self.policy.q).requires_grad_(False)
        self.optimiser = rollcast.Optimiser(self.policy, adopts=True)
        self._anchors = [rollcast.Anchor()] if self.config.dqn.prior else []
        if self.dataset is not None:
            self.imitation_optimiser = rollcast.Optimiser(self.policy.q)

    def handover(self) -> dict[str, float]:
        """Return the settings for a run that starts from this one, which skips a finished warm-up."""
        dqn = self.config.dqn
        settings = {"ppo.start_entropy": 0.25}
        if dqn.prior and self.buffer.written >= dqn.critic_warmup:
            settings |= {"dqn.critic_warmup": 0, "dqn.anchor": dqn.anchor}
        return settings

    def update(self, horizon: rollcast.Horizon) -> None:
        super().update(horizon)
        self.log("epsilon", self.config.dqn.epsilon)
        self.log("lr", self.config.dqn.lr)

    def train(self, batch: rollcast.Batch) -> None:
        """Take one gradient step, and copy the weights to the target network every `target_every` steps."""
        dqn = self.config.dqn
        self.gradient_step(self.optimiser, self.loss, batch, dqn.lr, dqn.max_grad_norm, self.evaluate)
        if self.batches_trained % dqn.target_every == 0:
            self.move_towards(self.target, self.policy.q, 1.0)
        for anchor in self._anchors:
            anchor.note_errors(self.handed_back("errors"))
            if self.buffer.written >= dqn.critic_warmup:
                self.policy.preference.copy_(dqn.anchor * anchor.error_size)

    def imitate(self, batch: rollcast.Batch) -> None:
        self.gradient_step(self.imitation_optimiser, self.imitation_loss, batch, self.config.dqn.lr)

    @rollcast.compiled
    def imitation_loss(self, batch: rollcast.Batch) -> Tensor:
        """Return the large-margin loss of Hester et al. (2018), for a batch of demonstrations."""
        q_values = self.policy.q(self.policy.inputs(batch.observations))
        demonstrated = batch.actions.long()
        others = torch.arange(q_values.shape[1], device=q_values.device) != demonstrated
        with_margin = q_values + IMITATION_MARGIN * others
        best = with_margin.gather(1, best_allowed(with_margin, batch.masks))
        loss: Tensor = (best - q_values.gather(1, demonstrated)).mean()
        self.log("imitation_loss", loss)
        return loss

    @rollcast.compiled
    def evaluate(self, batch: rollcast.Batch) -> None:
        """Run the networks before `loss`, and add their results to the batch.

        It sets `features`, every action's `q_values`, the taken action's `values`, and their `targets`.
        """
        network = self.policy.q
        with torch.no_grad():
            reached = self.policy.inputs(batch.next_observations)
            target_q = self.target(reached)
            choosing_q = network(reached) if self.config.dqn.double else target_q
            choosing_q = self.policy.with_prior(choosing_q, reached, batch.next_masks)
            rewards = batch.rewards / self.policy.reward_unit
            batch.targets = q_target(rewards, batch.discounts, choosing_q, target_q, batch.next_masks)
        seen = self.policy.inputs(batch.observations)
        batch.features = network.features(seen)
        batch.q_values = network.of_features(batch.features, seen)
        batch.values = batch.q_values.gather(1, batch.actions.long()).squeeze(1)
        relevance = self.policy.inputs.relevance(seen)
        batch.weights = getattr(batch, "weights", 1) * relevance * relevance
        self.hand_back("errors", relevance * (batch.values - batch.targets))
        batch.mark_derived("values", "observations", "actions", "features", "q_values")
        batch.mark_derived("targets", "next_observations", "next_masks", "rewards", "discounts")

    @rollcast.compiled
    def loss(self, batch: rollcast.Batch) -> Tensor:
        """Return the TD loss: the Huber loss, or under `policy.robust_scaling` half the squared error.

        With scaled rewards, the Huber loss would underweight a rare large cost.
        """
        batch.require_current("values", "targets")
        bound = 1e30 if self.config.policy.robust_scaling else 1.0
        terms = functional.huber_loss(batch.values, batch.targets, reduction="none", delta=bound)
        loss: Tensor = (batch.weights * terms).mean()
        self.log("q_loss", loss)
        self.log("mean_q", batch.values.mean() * self.policy.reward_unit)
        return loss
