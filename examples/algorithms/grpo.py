"""GRPO (Shao et al. 2024) for a Hugging Face language model with LoRA. It needs transformers and peft.

rollcast train examples/algorithms/guessing.py:Guessing --algo examples/algorithms/grpo.py:GRPO

An observation is the transcript so far, as token ids followed by -1, and an action is the next token.
"""

import sys
from typing import ClassVar

import numpy as np
import torch

import rollcast

sys.modules.setdefault("torchvision", None)  # which transformers would import, though text needs none of it
import peft  # noqa: E402
import transformers  # noqa: E402


class LanguageModel(rollcast.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        model = transformers.AutoModelForCausalLM.from_pretrained(config.grpo.model, dtype=torch.float32)
        lora = peft.LoraConfig(r=config.grpo.rank, target_modules=["q_proj", "v_proj"])
        self.model = peft.inject_adapter_in_model(lora, model)  # which freezes all the other weights

    def forward(self, tokens, places):
        """Log-probabilities [B, P, vocabulary] of the token after each position in `places` [B, P]."""
        hidden = self.model.get_decoder()(tokens.long().clamp(min=0), use_cache=False).last_hidden_state
        return self.model.lm_head(hidden[torch.arange(len(tokens))[:, None], places]).log_softmax(2)

    def sample(self, observations, masks, state, noise):
        place = (observations[0] >= 0).sum(1) - 1
        log_probs = self(observations[0], place[:, None])[:, 0]
        token = (log_probs + noise).argmax(1, keepdim=True)
        return rollcast.Decision(token, log_probs.gather(1, token)[:, 0], extras={"place": place})

    def greedy(self, observations, masks, state):
        return self.sample(observations, masks, state, noise=0.0)


class GRPO(rollcast.Algorithm):
    class Settings(rollcast.AlgorithmSettings):
        model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
        rank: int = 8
        lr: float = 1e-3
        clip: float = 0.2
        minibatch: int = 16  # episodes

    presets: ClassVar = {
        "any": {
            "steps": 10_000,
            "env": {"count": 32, "same_seed": 4, "group_size": 8},
            "rollout": {"whole_episodes": True, "horizon": 3},
            "policy": {"normalize_obs": False, "compile": False},
            "inference": {"slots": 1},
        }
    }

    @classmethod
    def make_policy(cls, config, spec):
        return LanguageModel(config, spec)

    def setup(self):
        self.optimiser = rollcast.Optimiser(self.policy)

    def update(self, horizon):
        grpo, envs = self.config.grpo, np.arange(self.config.env.count)
        returns = horizon.rewards.sum(0).reshape(-1, self.config.env.same_seed)  # a row for each seed
        advantages = (returns - returns.mean(1, keepdims=True)) / (returns.std(1, keepdims=True) + 1e-4)
        episodes = {
            "tokens": horizon.observations[0][horizon.valid.sum(0) - 1, envs],  # which hold all earlier turns
            "places": horizon.extras["place"].T,
            "actions": horizon.actions[..., 0].T,
            "old_log_probs": horizon.log_probs.T,
            "weights": (horizon.valid / horizon.valid.sum(0).clip(1)).T,
            "advantages": advantages.reshape(-1, 1),
        }
        for rows in np.array_split(self.random.permutation(envs), max(1, len(envs) // grpo.minibatch)):
            batch = rollcast.Batch(**{name: column[rows] for name, column in episodes.items()})
            self.gradient_step(self.optimiser, self.loss, batch, grpo.lr, max_norm=1.0)

    def loss(self, batch):
        log_probs = self.policy(batch.tokens, batch.places).gather(2, batch.actions.long()[..., None])[..., 0]
        ratio, clip = (log_probs - batch.old_log_probs).exp(), self.config.grpo.clip
        gains = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - clip, 1 + clip) * batch.advantages)
        self.log("surprise", -(batch.weights * log_probs).sum(1))
        return -(batch.weights * gains).sum(1).mean()
