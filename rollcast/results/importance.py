"""Permutation importance: how far a policy's actions move when one input is shuffled among the steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.agent import Agent
from rollcast.results.evaluation import Match, Played, play_guarded
from rollcast.results.players import Observer, Step
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_policy.acting import Acting, Inputs
from rollcast_proto.packing import pack_mask, pack_part

EPISODES, MOST_STEPS, MOST_NUMBERS = 20, 2000, 1 << 23
MOST_ELEMENTS = 128
"""A larger part of the observation, such as an image, is shuffled whole."""


@dataclass(frozen=True)
class _Sampling(Match):
    """Keeps a random sample of each episode's policy inputs: masks, hidden states and observations."""

    samples: list[Inputs] = field(default_factory=list)

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        spec, frames, steps = self.agent.spec, self.config.env.frame_stack, []
        read_mask, size = mask_reader(env), self.agent.saved.policy.state_size
        room, random = _most_steps(self.agent) // EPISODES + 1, np.random.default_rng(episode)

        def observe(step: Step) -> None:
            if not step.over:
                mask = read_mask(step.info) if spec.masked else None
                masks = np.ones(sum(spec.choices), bool) if mask is None else pack_mask(spec, mask)
                states = step.choice.state if step.choice else None
                state = np.zeros(size) if states is None else states[0]
                parts = [
                    pack_part(p, step.observation, frames).astype(p.wire_dtype) for p in spec.observation
                ]
                steps.append((random.random(), [masks, state.astype(np.float32), *parts]))
                steps[:] = sorted(steps, key=lambda own: own[0])[:room]

        played = super().play(env, episode, *observers, observe)
        columns = map(np.stack, zip(*(own for _, own in steps), strict=True))
        return played._replace(steps=[own if own.size else None for own in columns])

    def keep(self, played: Played) -> None:
        self.samples.append(played.steps)


def played_inputs(match: Match) -> list[Inputs]:
    play_guarded(sampling := _Sampling(match.agent, match.seed, match.sample, match.settings), EPISODES)
    return sampling.samples


def permutation_importance(agent: Agent, samples: Sequence[Inputs]) -> dict[str, float]:
    """Each input's importance, highest first: the share of actions that change, or of a Box's range."""
    random, spec, acting = np.random.default_rng(0), agent.spec, Acting(agent.saved.policy)
    if len({tuple(own.shape[1:] for own in sample if own is not None) for sample in samples}) != 1:
        return {}
    columns: list[Any] = [
        None if own[0] is None else np.concatenate(own) for own in zip(*samples, strict=True)
    ]
    frames = agent.config.env.frame_stack
    if [own.shape[1:] for own in columns[2:]] != [part.stacked_shape(frames) for part in spec.observation]:
        return {}
    rows = random.permutation(len(columns[2]))[: _most_steps(agent)]
    masks, state, *parts = (None if own is None else own[rows] for own in columns)
    order, (centre, reach) = random.permutation(len(rows)), spec.action_span()

    def decide(observations: list[Any], hidden: Any) -> Any:
        actions = acting.decide(observations, masks, hidden, None).actions
        if spec.continuous:
            boxes = actions[:, : spec.continuous].clip(*spec.action_bounds())
            actions[:, : spec.continuous] = (boxes - centre) / (2 * reach.clip(1e-30))
        return actions

    usual, moved = decide(parts, state), {}
    for name, place, element in _inputs(agent):
        shuffled = parts[place].copy()  # type: ignore[union-attr]
        by_frame = shuffled.reshape(len(rows), frames, -1)
        by_frame[..., element] = by_frame[order][..., element]
        moved[name] = decide([*parts[:place], shuffled, *parts[place + 1 :]], state)
    if state is not None:
        moved["the hidden state"] = decide(parts, state[order])
    shares = {name: float(np.abs(own - usual).clip(max=1).mean()) for name, own in moved.items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _inputs(agent: Agent) -> Iterator[tuple[str, int, int | slice]]:
    """Each input's name, the index of its part, and its element within the part."""
    parts, columns = agent.spec.observation, agent.config.columns.observations
    for place, part in enumerate(parts):
        name = part.name or "observation"
        if agent.config.policy.hides(part):
            continue
        if len(parts) == 1 and len(columns) == part.size:
            yield from ((column, place, element) for element, column in enumerate(columns))
        elif part.padded or part.kind == "image" or not 1 < part.size <= MOST_ELEMENTS:
            yield name, place, slice(None)
        else:
            yield from ((f"{name}[{element}]", place, element) for element in range(part.size))


def _most_steps(agent: Agent) -> int:
    numbers = agent.config.env.frame_stack * sum(part.size for part in agent.spec.observation)
    return min(MOST_STEPS, max(EPISODES, MOST_NUMBERS // numbers))
