"""`/act` and `/reward`. Whatever has arrived by one turn of the event loop is one batch."""

import asyncio
import contextlib
import itertools
import secrets
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import orjson
import structlog

from rollcast.serving.metrics import Metrics
from rollcast.serving.policies import BATCH_SIZES, Policies, Served
from rollcast.serving.requests import Refusal, flag_in, name_in, parsed, reward_in
from rollcast.serving.sessions import Memory, Recent
from rollcast_learner.datasets.decision_log import Conflict, Decision, DecisionLog, LogFull, Outcome
from rollcast_proto.games import MASK
from rollcast_proto.padding import item_counts
from rollcast_proto.spaces import Array

log = structlog.get_logger()

MOST_WAITING = 4096
MOST_SESSION_BYTES = 1 << 30
REMEMBERED_IDS = 50_000
"""Without a log, a repeated request gets its first answer if fewer requests with ids came in between."""
ACT_FIELDS = "observation", "mask", "session", "reset", "id", "agent"
REWARD_FIELDS = "id", "reward", "terminated", "truncated", "observation", "executed_action"

Answer = asyncio.Future[bytes]


@dataclass(slots=True)
class _Asked:
    agent: str | None
    frames: list[Array]
    mask: Array | None
    game: str | None  # the session, as a game's agents share it
    session: str | None
    reset: bool
    id: str | None
    answer: Answer

    @property
    def checksum(self) -> int:
        """Tells a repeated request from another one with the same id."""
        arrays = (*self.frames, *([] if self.mask is None else [self.mask]))
        return zlib.crc32(b"".join([repr(self.session).encode(), *(own.tobytes() for own in arrays)]))


class Decider:
    def __init__(
        self,
        policies: Policies,
        sample: bool,
        decisions: DecisionLog | None,
        most_sessions: int,
        session_seconds: float,
        metrics: Metrics,
    ) -> None:
        self.policies, self.decisions, self._metrics = policies, decisions, metrics
        self._random = np.random.default_rng() if sample else None
        room = MOST_SESSION_BYTES // max(own.session_bytes for own in policies.by_name.values())
        self.sessions = Recent[Memory](min(most_sessions, room), session_seconds)
        self._players = Recent[set[str | None]](most_sessions, session_seconds)
        """By a game's session, the agents that have acted in its episode."""
        self._answers = Recent[tuple[int, bytes]](REMEMBERED_IDS, session_seconds)
        self._ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._asked: list[_Asked] = []
        self._told: list[tuple[Outcome, Answer]] = []
        self._loop = asyncio.get_running_loop()

    def act(self, body: bytes) -> Answer:
        fields = parsed(body, ACT_FIELDS)
        agent, session, observation = (
            name_in(fields, "agent"),
            name_in(fields, "session"),
            fields.get("observation"),
        )
        reader, mask = self.policies.of(agent).reader, fields.get("mask")
        if mask is None and self.policies.whole.spec.agents and isinstance(observation, dict):
            mask = observation.get(MASK)
        if mask is None and reader.spec.masked and self.policies.whole.config.policy.points_at is None:
            raise Refusal(400, "mask", "is missing, and this policy was trained with masks. Give the env's.")
        if game := agent and session:  # each of a game's agents has its own memory
            session = orjson.dumps([session, agent]).decode()
        frames, allowed = reader.frames(observation), reader.mask(mask)
        reset, id = flag_in(fields, "reset"), name_in(fields, "id")
        self._asked.append(
            _Asked(agent, frames, allowed, game, session, reset, id, answer := self._promise())
        )
        return answer

    def reward(self, body: bytes) -> Answer:
        if self.decisions is None:
            raise Refusal(404, None, "this server keeps no rewards. Start it with --log or --learn.")
        fields, reader = parsed(body, REWARD_FIELDS), self.policies.of(None).reader
        if (id := name_in(fields, "id")) is None:
            raise Refusal(400, "id", "is missing. Give the one that /act answered with.")
        last, executed = fields.get("observation"), fields.get("executed_action")
        outcome = Outcome(
            id,
            reward_in(fields),
            flag_in(fields, "terminated"),
            flag_in(fields, "truncated"),
            None if last is None else reader.frames(last),
            None if executed is None else reader.action(executed),
        )
        self._told.append((outcome, answer := self._promise()))
        return answer

    def _promise(self) -> Answer:
        if (waiting := len(self._asked) + len(self._told)) >= MOST_WAITING:
            raise Refusal(429, None, f"{MOST_WAITING} requests are waiting. Try again soon.")
        if not waiting:
            self._loop.call_soon(self._flush)
        return self._loop.create_future()

    def _flush(self) -> None:
        """Answer one batch. Nothing is answered or remembered before the log has it."""
        batch, told, self._told = self._next_batch(), self._told, []
        if self._asked:
            self._loop.call_soon(self._flush)
        effects: list[Callable[[], None]] = []
        try:
            with self.decisions.transaction() if self.decisions else contextlib.nullcontext():
                results = [*self._decide(batch, effects), *(self._take(own, effects) for own, _ in told)]
        except Exception as error:
            if is_full := isinstance(error, LogFull):
                self._metrics.failed_writes.inc()
            else:
                log.exception("a batch failed")
            refusal = Refusal(507 if is_full else 500, None, f"nothing was decided or kept: {error}")
            results, effects = [refusal] * (len(batch) + len(told)), []
        for effect in effects:
            effect()
        for answer, result in zip(
            [*(own.answer for own in batch), *(own for _, own in told)], results, strict=True
        ):
            if answer.done():  # its caller has left
                continue
            answer.set_exception(result) if isinstance(result, Refusal) else answer.set_result(result)

    def _next_batch(self) -> list[_Asked]:
        """Of one policy, with each session and each id once. So a session's requests keep their order."""
        batch: list[_Asked] = []
        later: list[_Asked] = []
        taken: set[object] = set()
        first = self._asked and self.policies.of(self._asked[0].agent)
        for asked in self._asked:
            fits = len(batch) < BATCH_SIZES[-1] and self.policies.of(asked.agent) is first
            if asked.session or asked.id:
                keys = {asked.game or asked.session, (asked.id,)} - {None, (None,)}
                fits &= taken.isdisjoint(keys)
                taken |= keys
            (batch if fits else later).append(asked)
        self._asked = later
        return batch

    def _decide(self, batch: list[_Asked], effects: list[Callable[[], None]]) -> list[bytes | Refusal]:
        if not batch:
            return []
        served = self.policies.of(batch[0].agent)
        results: list[Any] = [self._repeated(asked) or self._memory(served, asked) for asked in batch]
        places = [place for place, result in enumerate(results) if isinstance(result, Memory)]
        if not places:
            return results
        rows, memories = [batch[place] for place in places], [results[place] for place in places]
        seen = [served.stacked(own.frames, memory.stacks) for own, memory in zip(rows, memories, strict=True)]
        masks = self._masks(
            served, rows, observations := [np.array(part) for part in zip(*seen, strict=True)]
        )
        states = np.array([memory.state for memory in memories]) if served.state_size else None
        choice = served.acting.decide(observations, masks, states, self._random)
        sound = served.gate.allows(choice.actions, masks)
        if choice.state is not None:
            sound &= np.isfinite(choice.state).all(1)
        actions = iter(served.gate(choice.actions[sound], None) if sound.any() else ())
        self._metrics.note_batch(len(rows))
        for row, (place, asked, is_sound) in enumerate(zip(places, rows, sound.tolist(), strict=True)):
            if not is_sound:
                results[place] = Refusal(422, "observation", "leads to no finite action. Check its scale.")
                continue
            id, version = asked.id or next(self._ids), self.policies.version
            results[place] = answer = orjson.dumps(
                {"action": next(actions), "id": id, "version": version}, _listed, _JSON_OPTIONS
            )
            if self.decisions:
                log_prob = (
                    0.0 if choice.log_probs is None or self._random is None else float(choice.log_probs[row])
                )
                mask = masks[row] if masks is not None else None
                made = asked.frames, mask, choice.actions[row], log_prob, version, asked.checksum, answer
                self.decisions.add(Decision(id, asked.session, asked.reset, *made))
            elif asked.id:
                self._answers.set(id, (asked.checksum, answer))
            if asked.game and (players := self._players_before(asked)) is not None:
                effects.append(partial(self._players.set, asked.game, players | {asked.agent}))
            if asked.session and served.remembers:
                state = None if choice.state is None else choice.state[row].copy()
                memory = Memory(seen[row] if served.frames > 1 else None, state)
                effects.append(partial(self.sessions.set, asked.session, memory))
        return results

    def _masks(self, served: Served, rows: list[_Asked], observations: list[Array]) -> Array | None:
        spec, points_at = served.spec, served.agent.config.policy.points_at
        if not spec.masked and all(asked.mask is None for asked in rows):
            return None
        every = np.ones(sum(spec.choices), bool)
        masks = np.array([every if asked.mask is None else asked.mask for asked in rows])
        for part, tables in zip(spec.observation, observations, strict=True):
            if part.is_pointed_at(points_at):
                masks &= np.arange(len(every)) < item_counts(part, tables).clip(1)[:, None]
        return masks

    def _repeated(self, asked: _Asked) -> bytes | Refusal | None:
        if asked.id is None:
            return None
        if not (
            first := self.decisions.answer_to(asked.id) if self.decisions else self._answers.get(asked.id)
        ):
            return None
        other = Refusal(409, "id", "has been used for another request. Give each decision an id of its own.")
        return first[1] if first[0] == asked.checksum else other

    def _players_before(self, asked: _Asked) -> set[str | None] | None:
        """A `reset` starts a game's next episode, unless this agent has yet to act in the present one."""
        players = self._players.get(asked.game) if asked.game else None
        return set() if asked.reset and (players is None or asked.agent in players) else players

    def _memory(self, served: Served, asked: _Asked) -> Memory | Refusal:
        if asked.game and (players := self._players_before(asked)) is not None:
            asked.reset = asked.agent not in players
        if not (served.remembers and asked.session) or asked.reset:
            return Memory(None, np.zeros(served.state_size, np.float32))
        return self.sessions.get(asked.session) or Refusal(
            410, "session", 'is unknown, over or expired, so its memory is gone. Start it with "reset": true.'
        )

    def _take(self, outcome: Outcome, effects: list[Callable[[], None]]) -> bytes | Refusal:
        assert self.decisions is not None
        try:
            is_new, ended = self.decisions.add_outcome(outcome)
        except Conflict as error:
            return Refusal(error.status, error.field, str(error))
        effects += [self._metrics.rewards.inc] * is_new
        effects += [partial(self.sessions.forget, ended)] if ended else []
        return orjson.dumps({"id": outcome.id})


_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


def _listed(value: Any) -> Any:
    """For an array that orjson does not take as it is."""
    return value.tolist()
