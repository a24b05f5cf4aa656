"""A game of three turns for a language model: guess a number, with a hint after each wrong guess."""

import functools

import gymnasium as gym
import numpy as np
import tokenizers

LENGTH, TURNS = 32, 3


@functools.cache
def load_tokenizer(name):
    """Load a tokenizer from a file, or by a model's name on Hugging Face."""
    return (
        tokenizers.Tokenizer.from_file if name.endswith(".json") else tokenizers.Tokenizer.from_pretrained
    )(name)


class Guessing(gym.Env):
    """The right number earns 1. An answer that is not a number, or that the hints rule out, costs 0.25."""

    def __init__(self, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct"):
        self.tokenizer = load_tokenizer(tokenizer)
        self.observation_space = gym.spaces.Box(-1, self.tokenizer.get_vocab_size() - 1, (LENGTH,), np.int64)
        self.action_space = gym.spaces.Discrete(self.tokenizer.get_vocab_size())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.possible = int(self.np_random.integers(1, 8)), range(1, 8)
        self.tokens, self.turn = [], 0
        return self.say("Guess my number from 1 to 7.\nGuess: "), {}

    def step(self, action):
        word = self.tokenizer.decode([int(action)]).strip()
        guess = int(word) if word.isascii() and word.isdigit() else None
        won, reward = guess == self.number, -0.25 * (guess not in self.possible)
        hint = "no" if guess is None else "higher" if guess < self.number else "lower"
        if guess is not None:
            self.possible = [n for n in self.possible if n != guess and (n > guess) == (self.number > guess)]
        self.turn += 1
        self.tokens.append(int(action))
        seen = self.say(f"\nHint: {hint}\nGuess: ")
        return seen, reward + won, won or self.turn == TURNS, False, {"is_success": won}

    def say(self, text):
        self.tokens += self.tokenizer.encode(text, add_special_tokens=False).ids
        return np.array((self.tokens + [-1] * LENGTH)[:LENGTH])
