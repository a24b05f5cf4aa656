"""`/act` and `/reward`. The requests that arrive in one turn of the event loop form a batch."""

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
from rollcast.serving.sessions import ExpiringCache, SessionState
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
class _ActRequest:
    agent: str | None
    frames: list[Array]
    mask: Array | None
    game: str | None  # in a multi-agent env, the session that the agents share
    session: str | None
    reset: bool
    id: str | None
    answer: Answer

    @property
    def checksum(self) -> int:
        """Distinguishes a retry from a different request with the same id."""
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
        self.sessions = ExpiringCache[SessionState](min(most_sessions, room), session_seconds)
        self._players = ExpiringCache[set[str | None]](most_sessions, session_seconds)
        """For each multi-agent session, the agents that have acted in the current episode."""
        self._answers = ExpiringCache[tuple[int, bytes]](REMEMBERED_IDS, session_seconds)
        self._ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._requests: list[_ActRequest] = []
        self._outcomes: list[tuple[Outcome, Answer]] = []
        self._loop = asyncio.get_running_loop()

    def act(self, body: bytes) -> Answer:
        fields = parsed(body, ACT_FIELDS)
        agent, session = name_in(fields, "agent"), name_in(fields, "session")
        observation = fields.get("observation")
        reader, mask = self.policies.of(agent).reader, fields.get("mask")
        if mask is None and self.policies.whole.spec.agents and isinstance(observation, dict):
            mask = observation.get(MASK)
        if mask is None and reader.spec.masked and self.policies.whole.config.policy.points_at is None:
            raise Refusal(400, "mask", "is missing, and this policy was trained with action masks.")
        if game := agent and session:  # each agent has its own hidden state and frame stack
            session = orjson.dumps([session, agent]).decode()
        frames, allowed = reader.frames(observation), reader.mask(mask)
        reset, id = flag_in(fields, "reset"), name_in(fields, "id")
        answer = self._new_answer()
        self._requests.append(_ActRequest(agent, frames, allowed, game, session, reset, id, answer))
        return answer

    def reward(self, body: bytes) -> Answer:
        if self.decisions is None:
            raise Refusal(404, None, "this server does not log rewards. Start it with --log or --learn.")
        fields, reader = parsed(body, REWARD_FIELDS), self.policies.of(None).reader
        if (id := name_in(fields, "id")) is None:
            raise Refusal(400, "id", "is missing. Send the id that /act returned.")
        last, executed = fields.get("observation"), fields.get("executed_action")
        outcome = Outcome(
            id,
            reward_in(fields),
            flag_in(fields, "terminated"),
            flag_in(fields, "truncated"),
            None if last is None else reader.frames(last),
            None if executed is None else reader.action(executed),
        )
        self._outcomes.append((outcome, answer := self._new_answer()))
        return answer

    def _new_answer(self) -> Answer:
        if (waiting := len(self._requests) + len(self._outcomes)) >= MOST_WAITING:
            raise Refusal(429, None, f"{MOST_WAITING} requests are waiting. Try again soon.")
        if not waiting:
            self._loop.call_soon(self._flush)
        return self._loop.create_future()

    def _flush(self) -> None:
        """Answer one batch. Responses and session updates wait until the log has committed it."""
        batch, outcomes, self._outcomes = self._next_batch(), self._outcomes, []
        if self._requests:
            self._loop.call_soon(self._flush)
        effects: list[Callable[[], None]] = []
        try:
            with self.decisions.transaction() if self.decisions else contextlib.nullcontext():
                results = [
                    *self._decide(batch, effects),
                    *(self._log_outcome(own, effects) for own, _ in outcomes),
                ]
        except Exception as error:
            if is_full := isinstance(error, LogFull):
                self._metrics.failed_writes.inc()
            else:
                log.exception("a batch failed")
            refusal = Refusal(507 if is_full else 500, None, f"nothing was changed: {error}")
            results, effects = [refusal] * (len(batch) + len(outcomes)), []
        for effect in effects:
            effect()
        answers = [request.answer for request in batch] + [answer for _, answer in outcomes]
        for answer, result in zip(answers, results, strict=True):
            if answer.done():  # the caller has disconnected
                continue
            answer.set_exception(result) if isinstance(result, Refusal) else answer.set_result(result)

    def _next_batch(self) -> list[_ActRequest]:
        """Take requests for one policy, with each session and id at most once, to keep sessions in order."""
        batch: list[_ActRequest] = []
        later: list[_ActRequest] = []
        taken: set[object] = set()
        first = self._requests and self.policies.of(self._requests[0].agent)
        for request in self._requests:
            fits = len(batch) < BATCH_SIZES[-1] and self.policies.of(request.agent) is first
            if request.session or request.id:
                keys = {request.game or request.session, (request.id,)} - {None, (None,)}
                fits &= taken.isdisjoint(keys)
                taken |= keys
            (batch if fits else later).append(request)
        self._requests = later
        return batch

    def _decide(self, batch: list[_ActRequest], effects: list[Callable[[], None]]) -> list[bytes | Refusal]:
        if not batch:
            return []
        served = self.policies.of(batch[0].agent)
        results: list[Any] = [self._repeated(own) or self._session_state(served, own) for own in batch]
        places = [place for place, result in enumerate(results) if isinstance(result, SessionState)]
        if not places:
            return results
        rows, sessions = [batch[place] for place in places], [results[place] for place in places]
        seen = [served.stacked(new.frames, old.stacks) for new, old in zip(rows, sessions, strict=True)]
        observations = [np.array(part) for part in zip(*seen, strict=True)]
        masks = self._masks(served, rows, observations)
        states = np.array([session.state for session in sessions]) if served.state_size else None
        choice = served.acting.decide(observations, masks, states, self._random)
        valid = served.gate.allows(choice.actions, masks)
        if choice.state is not None:
            valid &= np.isfinite(choice.state).all(1)
        actions = iter(served.gate(choice.actions[valid], None) if valid.any() else ())
        self._metrics.note_batch(len(rows))
        for row, (place, request, is_valid) in enumerate(zip(places, rows, valid.tolist(), strict=True)):
            if not is_valid:
                results[place] = Refusal(422, "observation", "leads to no finite action. Check its scale.")
                continue
            id, version = request.id or next(self._ids), self.policies.version
            results[place] = answer = _to_json({"action": next(actions), "id": id, "version": version})
            if self.decisions:
                log_probs = None if self._random is None else choice.log_probs
                log_prob = 0.0 if log_probs is None else float(log_probs[row])
                mask = masks[row] if masks is not None else None
                made = request.frames, mask, choice.actions[row], log_prob, version, request.checksum, answer
                self.decisions.add(Decision(id, request.session, request.reset, *made))
            elif request.id:
                self._answers.set(id, (request.checksum, answer))
            if request.game and (players := self._players_before(request)) is not None:
                effects.append(partial(self._players.set, request.game, players | {request.agent}))
            if request.session and served.is_stateful:
                state = None if choice.state is None else choice.state[row].copy()
                session = SessionState(seen[row] if served.frames > 1 else None, state)
                effects.append(partial(self.sessions.set, request.session, session))
        return results

    def _masks(self, served: Served, rows: list[_ActRequest], observations: list[Array]) -> Array | None:
        spec, points_at = served.spec, served.agent.config.policy.points_at
        if not spec.masked and all(request.mask is None for request in rows):
            return None
        every = np.ones(sum(spec.choices), bool)
        masks = np.array([every if request.mask is None else request.mask for request in rows])
        for part, tables in zip(spec.observation, observations, strict=True):
            if part.is_pointed_at(points_at):
                masks &= np.arange(len(every)) < item_counts(part, tables).clip(1)[:, None]
        return masks

    def _repeated(self, request: _ActRequest) -> bytes | Refusal | None:
        if request.id is None:
            return None
        first = self.decisions.answer_to(request.id) if self.decisions else self._answers.get(request.id)
        if not first:
            return None
        other = Refusal(409, "id", "has been used for another request. Give each decision an id of its own.")
        return first[1] if first[0] == request.checksum else other

    def _players_before(self, request: _ActRequest) -> set[str | None] | None:
        """The agents that have acted in this episode. A `reset` from one of them starts a new episode."""
        players = self._players.get(request.game) if request.game else None
        return set() if request.reset and (players is None or request.agent in players) else players

    def _session_state(self, served: Served, request: _ActRequest) -> SessionState | Refusal:
        if request.game and (players := self._players_before(request)) is not None:
            request.reset = request.agent not in players
        if not (served.is_stateful and request.session) or request.reset:
            return SessionState(None, np.zeros(served.state_size, np.float32))
        return self.sessions.get(request.session) or Refusal(
            410, "session", 'is unknown, finished or expired, so it has no state. Send "reset": true.'
        )

    def _log_outcome(self, outcome: Outcome, effects: list[Callable[[], None]]) -> bytes | Refusal:
        assert self.decisions is not None
        try:
            is_new, ended = self.decisions.add_outcome(outcome)
        except Conflict as error:
            return Refusal(error.status, error.field, str(error))
        effects += [self._metrics.rewards.inc] * is_new
        effects += [partial(self.sessions.forget, ended)] if ended else []
        return orjson.dumps({"id": outcome.id})


_to_json = partial(
    orjson.dumps,
    default=lambda array: array.tolist(),  # for arrays that orjson cannot serialise directly
    option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS,
)
