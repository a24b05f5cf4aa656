"""What `/act` and `/reward` answer and keep, with no sockets."""

import asyncio
import json
import shutil
import sqlite3

import jsonschema
import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry

import rollcast
from benchmarks import runs
from rollcast.serving.decider import Decider
from rollcast.serving.learning import live_settings
from rollcast.serving.metrics import Metrics
from rollcast.serving.openapi import describe
from rollcast.serving.policies import Policies
from rollcast.serving.requests import Refusal
from rollcast_config.reading import parse_assignments
from rollcast_learner.datasets import decision_log
from rollcast_learner.datasets.loading import logged_steps
from rollcast_learner.log_source import LogSource
from rollcast_learner.loop import train
from rollcast_learner.run import open_run, running
from rollcast_proto.columns import ColumnsConfig
from rollcast_runtime.runfolder import RunFolder

MIX = "tests.support.mix:make"


def plain(value):
    """As a caller would send it."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    return [plain(own) for own in value] if isinstance(value, tuple | list) else np.asarray(value).tolist()


class Desk:
    """A `Decider` on a loop of its own."""

    def __init__(self, folder, env, *assignments, log=False, sessions=100):
        agent = rollcast.Agent.new(env, parse_assignments(assignments))
        torch.manual_seed(0)
        for parameter in agent.module.parameters():  # so that actions depend on every input
            parameter.data += 0.2 * torch.randn(parameter.shape)
        agent.save(file := folder / "policy.safetensors")
        self.file, self.agent, self.loop = file, rollcast.load(file), asyncio.new_event_loop()
        self.policies, self.folder = Policies.read(file, log, log, True, None), folder / "run/log"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = (
            decision_log.DecisionLog(self.folder, self.policies.of(None).spec, 600, 3600, -1) if log else None
        )

        async def make():
            return Decider(self.policies, log, self.log, sessions, 3600, Metrics(CollectorRegistry()))

        self.decider = self.loop.run_until_complete(make())

    def together(self, *requests):
        """The answers or refusals of requests that arrive at once. One with a reward goes to `/reward`."""

        async def ask(fields):
            post = self.decider.reward if "reward" in fields else self.decider.act
            try:
                return json.loads(await post(json.dumps(plain(fields)).encode()))
            except Refusal as refusal:
                return refusal.status, refusal.field

        async def gather():
            return await asyncio.gather(*map(ask, requests))

        return self.loop.run_until_complete(gather())

    def __call__(self, **fields):
        return self.together(fields)[0]

    def steps(self):
        return logged_steps(str(self.folder), ColumnsConfig(), self.policies.of(None).spec, [])


KINDS = {
    "masks and a stack": ["env.kwargs={masks=true,action='mixed',image=true}", "env.frame_stack=3"],
    "sets and memory": [
        "env.kwargs={set=true,graph=true,text=true}",
        "policy.recurrent=lstm",
        "env.max_items=4",
    ],
    "a pointer": ["env.kwargs={set=true}", "policy.points_at=set", "env.max_items=3"],
    "padding": ["env.kwargs.action=box", "algo=sac", "env.frame_stack=2", "env.frame_padding=zeros"],
    "a game": [
        "env.kwargs={game=true,masks=true}",
        "policy.recurrent=gru",
        "agents.policies={left='a',right='b'}",
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_interleaved_sessions_get_the_actions_of_agent_act(tmp_path, kind):
    desk = Desk(tmp_path, MIX, "policy.hidden=[8]", "policy.critic_only=secret", *KINDS[kind])
    schema = describe(desk.policies, False, False)["paths"]["/act"]["post"]
    requests, expected, frames = [], [], desk.agent.config.env.frame_stack
    for number in range(6):
        env, name = rollcast.make_env(desk.file), ["left", "right"][number % 2] if kind == "a game" else None
        env, state = env.envs[name] if name else env, None
        seen, info = env.reset(seed=number)
        for step in range(3):
            action, state = desk.agent.act(seen, state, mask := info.get("action_mask"), agent=name)
            newest = {key: own[-1] if frames > 1 else own for key, own in seen.items() if key != "secret"}
            fields = {"observation": newest, "session": number % 3 if not name else 0, "reset": not step}
            requests.append(
                fields | ({"agent": name} if name else {}) | ({} if mask is None else {"mask": mask})
            )
            expected.append(plain(action))
            seen, *_, info = env.step(action)
    for request, answer, action in zip(requests, desk.together(*requests), expected, strict=True):
        assert np.hstack([answer["action"]] if np.isscalar(action) else answer["action"]) == pytest.approx(
            np.hstack([action] if np.isscalar(action) else action), abs=1e-4
        )
        for body, part in ((plain(request), schema["requestBody"]), (answer, schema["responses"]["200"])):
            jsonschema.validate(body, part["content"]["application/json"]["schema"])


def test_a_bad_request_names_its_field_and_harms_no_other(tmp_path):
    desk = Desk(tmp_path, MIX, "env.kwargs={masks=true,image=true}", "policy.hidden=[8]")
    seen = rollcast.make_env(desk.file).reset(seed=0)[0]
    good = {"observation": seen, "mask": [0, 0, 1]}
    bad = {
        "observation.place": [seen | {"place": own} for own in ([1, 2], "1", [None], [1e39], [[1], 2], {})],
        "observation.image": [seen | {"image": seen["image"] + own} for own in (0.5, 256.0)] + [None],
    }
    cases = [(good | {"observation": own}, field) for field, values in bad.items() for own in values]
    cases += [(good | {"mask": own}, "mask") for own in ([0, 0, 0], [1, 1], ["1", "0", "0"], [2, 0, 0], None)]
    cases += [(good | {field: [1]}, field) for field in ("sesion", "session", "reset", "id", "agent")]
    *refusals, answer = desk.together(*(fields for fields, _ in cases), good)
    assert refusals == [(400, field) for _, field in cases] and answer["action"] == 2


def test_a_session_never_goes_on_with_an_empty_memory_or_takes_a_repeat_twice(tmp_path):
    desk = Desk(tmp_path, "Pendulum-v1", "policy.recurrent=gru", sessions=2)
    step = {"observation": [0.1, 0.2, 0.3]}
    assert desk(**step, session="a") == (410, "session")
    first, second, repeat, third = desk.together(
        *(step | {"session": "a", "reset": id == 1, "id": id} for id in (1, 2, 2, 3))
    )
    assert first["action"] != second["action"] and repeat == second
    assert desk(observation=[0, 0, 0], session="a", id=2) == (409, "id")
    again = [desk(**step, session="b", reset=not n)["action"] for n in range(3)]
    assert again == [own["action"] for own in (first, second, third)]
    desk(**step, session="c", reset=True)
    assert desk(**step, session="a") == (410, "session") and desk(**step, session="b")["action"]


def test_the_first_move_of_a_game_starts_every_agent_afresh(tmp_path):
    desk = Desk(tmp_path, MIX, "env.kwargs={game=true,action='box'}", "policy.recurrent=gru")
    seen = rollcast.make_env(desk.file).envs["left"].reset(seed=0)[0]

    def game(*resets):
        turns = zip(["left", "right"] * 2, [*resets, False, False], strict=True)
        asked = ({"observation": seen, "session": 1, "agent": name, "reset": own} for name, own in turns)
        return [answer["action"] for answer in desk.together(*asked)]

    assert (first := game(True, False)) == game(True, True) == game(True, False) and first[1] != first[3]


def test_an_outcome_that_the_log_could_not_keep_is_refused(tmp_path):
    desk = Desk(tmp_path, "CartPole-v1", log=True)
    desk(observation=[0] * 4, mask=[1, 0], id=1, session=1, reset=True)
    assert desk(id=1, reward=1, executed_action=1) == (400, "executed_action")
    assert desk(id=1, reward=1, truncated=True) == desk(id=1, reward=1, truncated=True) == {"id": "1"}
    assert desk(id=1, reward=1, truncated=True, observation=[1] * 4) == (409, "id")


def test_rewards_in_any_order_or_never_join_into_episodes(tmp_path, monkeypatch):
    desk = Desk(tmp_path, "Pendulum-v1", log=True)
    for id, (session, reset) in enumerate(["a1", "b1", "a0", "b0", "a0", "a0", "b1"]):
        desk(observation=[id, 0, 0], session=session, reset=reset == "1", id=id)
    desk(observation=[7, 0, 0], id=7)
    told = [
        {"id": 4, "terminated": True},
        {"id": 7, "executed_action": [1.5]},
        {"id": 3, "observation": [9, 0, 0]},
    ]
    told += [{"id": 0}, {"id": 1}, {"id": 5}, {"id": 0}]
    assert desk.together(*(own | {"reward": own["id"]} for own in told)) == [
        {"id": str(own["id"])} for own in told
    ]
    assert desk(id=0, reward=5) == (409, "id") and desk(id=99, reward=1) == (404, "id")
    assert desk.log.close_overdue() == 0 and desk.steps().partial.sum() == 3

    now = decision_log.time.time()
    monkeypatch.setattr(decision_log.time, "time", lambda: now + 4000)
    assert desk.log.close_overdue() == 2 and desk(id=2, reward=2) == (409, "id")
    steps = desk.steps()
    assert steps.frames[0][:8, 0].tolist() == [7, 0, 2, 4, 5, 1, 3, 6] and not steps.partial.any()
    assert steps.frames[0][steps.reached(), 0].tolist() == [7, 2, 4, 4, 5, 3, 9, 6]
    assert (
        steps.columns["rewards"].tolist() == [7, 0, -1, 4, 5, 1, 3, -1] and steps.columns["actions"][0] == 1.5
    )
    assert np.flatnonzero(steps.columns["terminated"]).tolist() == [0, 3]
    assert np.flatnonzero(steps.ends).tolist() == [0, 3, 4, 6, 7]


def test_a_full_disk_refuses_whole_requests_and_moves_no_memory(tmp_path):
    desk = Desk(tmp_path, "CartPole-v1", "env.frame_stack=2", log=True)
    desk.log._run("PRAGMA max_page_count = 14")
    answers = [desk(observation=[n, 0, 0, 0], session="a", reset=not n, id=n) for n in range(200)]
    kept = answers.index((507, None))
    assert desk.decider.sessions.get("a").stacks[0][4] == max(
        n for n, own in enumerate(answers) if "id" in own
    )
    desk.log._run("PRAGMA max_page_count = 100000")
    assert "action" in desk(observation=[kept, 0, 0, 0], session="a", id=kept)
    with sqlite3.connect(desk.folder / decision_log.FILE) as database:
        ids = [int(row[0]) for row in database.execute("SELECT id FROM decisions")]
    assert sorted(ids) == sorted([kept, *(n for n, own in enumerate(answers) if "id" in own)])


@pytest.mark.parametrize("kind", ["masks and a stack", "sets and memory"])
def test_the_log_of_any_spaces_trains_a_clone(tmp_path, local, kind):
    desk = Desk(tmp_path, MIX, "policy.hidden=[8]", *KINDS[kind], "env.frame_stack=1", log=True)
    env = rollcast.make_env(desk.file)
    seen, info = env.reset(seed=0)
    for _ in range(3):
        answer = desk(observation=seen, session="a", reset=not env.unwrapped.t, mask=info.get("action_mask"))
        seen, reward, _, truncated, info = env.step(desk.agent.act(seen, mask=info.get("action_mask"))[0])
        desk(id=answer["id"], reward=reward, truncated=truncated, observation=seen)
    run = local("", "algo=iql", f"data={desk.folder}", "steps=4", "rollout.horizon=2", "policy.compile=false")
    assert run.finish()["status"] == "finished" and len(run.algorithm.dataset) == 3
    assert ((chances := desk.steps().columns["extras.probability"]) > 0).all() and len(set(chances)) == 3


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_learner_gives_the_same_weights_whenever_it_reads_the_log(tmp_path, algo):
    desk = Desk(tmp_path, "Pendulum-v1", "env.frame_stack=2", f"algo={algo}", "policy.hidden=[8]", log=True)
    more = parse_assignments(["rollout.horizon=16", "steps=64", "sac.warmup_steps=16", "sac.batch=8"])
    settings = live_settings(None, None, more) | {"init_from": str(desk.file)}

    def learn(out):
        source = LogSource(RunFolder(out), lambda: not source.has_next())
        state, writer = open_run(settings, RunFolder(out), source, torch.device("cpu"))
        with running(RunFolder(out), state, source, writer):
            list(train(state, source, writer))
        return runs.read_json(out / "summary.json")

    for step in range(18):
        answers = desk.together(
            *({"observation": [step, n, 1], "session": n, "reset": not step % 3} for n in range(4))
        )
        desk.together(*({"id": own["id"], "reward": 1, "terminated": step % 3 == 2} for own in answers))
        if step in (5, 9):
            assert learn(tmp_path / "run")["status"] == "interrupted"
    shutil.copytree(desk.folder, tmp_path / "again/log")
    in_parts, at_once = learn(tmp_path / "run"), learn(tmp_path / "again")
    assert in_parts["exact"] and in_parts["weights_sha256"] == at_once["weights_sha256"]
    assert (at_once["status"], at_once["mean_return"]) == ("finished", 3)


def test_an_offline_algorithm_is_refused_by_its_name_wherever_it_was_set():
    with pytest.raises(rollcast.UsageError, match=r"^iql is an offline algorithm"):
        live_settings(None, {"algo": "iql"}, {})
