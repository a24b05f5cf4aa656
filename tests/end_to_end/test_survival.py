"""A run outlives side matters, saves before it ends, and touches only its own files."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import zmq

import rollcast
from benchmarks import runs
from rollcast_config.settings import validate
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.workers.coordinator import STALL_SECONDS, Coordinator
from rollcast_proto import codec
from rollcast_proto import messages as m
from rollcast_proto.errors import RollcastError
from rollcast_proto.schema import Schema
from rollcast_proto.seeding import Purpose, env_seed, stream
from rollcast_runtime.csv_files import Evaluation, read_evaluations, write_evaluations
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import FORMAT, RunFolder
from tests.learner.test_protocol import OUTPUTS
from tests.support.awkward import awkward
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.inprocess import LocalRun, resolved, settings_for
from tests.support.networks import network
from tests.support.tasks import SMALL, TASKS, arguments

ENDLESS = arguments("discrete", "steps=1e9")


def unlucky(how, seed, *more):
    return [
        awkward("Unlucky"),
        *runs.sets(*SMALL, f"env.kwargs.how={how}", f"env.kwargs.seeds=[{seed}]", *more),
    ]


@pytest.mark.long
@pytest.mark.parametrize("how", ["raise", "hang", "quit"])
def test_an_evaluations_bad_episode_is_dropped_and_counted(tmp_path, how):
    second_episode = stream(0, Purpose.EVALUATION, 1).integers(2**31, size=2)[0]
    flags = unlucky(
        how, second_episode, "steps=512", "eval.every_steps=256", "eval.episodes=3", "env.step_timeout=1"
    )
    assert runs.train(tmp_path, *flags)["status"] == "finished"
    assert [(row["episodes"], row["dropped"]) for row in runs.rows(tmp_path / "eval.csv")] == [("2", "1")] * 2
    assert json.loads(command("eval", tmp_path, "--json").stdout)["dropped"] == 1


@pytest.mark.long
def test_a_run_outlives_an_evaluator_that_cannot_start(tmp_path):
    with RunFolder(tmp_path).lock("evaluator"):
        done = command(
            "train", *arguments("discrete", "steps=2048", "eval.every_steps=256"), "--out", tmp_path
        )
    assert done.returncode == 0 and "evaluation has stopped" in done.stderr


@pytest.mark.long
@pytest.mark.exact
def test_an_env_that_exits_with_0_has_crashed(tmp_path):
    flags = unlucky("quit", env_seed(0, 8, 3, 0), "steps=512", "env.kwargs.at=20")
    summary = runs.train(tmp_path, *flags, "--env-servers", 1)
    assert summary["status"] == "finished" and "crashed again" in summary["inexact_reasons"][0]


def test_a_failing_run_saves_its_last_update(tmp_path):
    flags = unlucky("raise", env_seed(0, 8, 3, 0), "env.kwargs.at=40", "env.max_faults=0")
    done = command("train", *flags, "--out", tmp_path)
    assert done.returncode == 1 and "at 256 steps, is kept" in done.stderr
    assert read_json(tmp_path / "summary.json")["steps"] == rollcast.load(tmp_path).steps == 256


@pytest.mark.parametrize("name", ["continuous", "sac"])
def test_an_update_that_is_not_finite_is_undone_and_the_one_before_is_saved(local, tmp_path, name):
    run = LocalRun(tmp_path, *TASKS[name], "steps=2048")
    for _ in range(13):
        run.update()
    fragments = run.collect()
    for fragment in fragments:
        fragment.columns["rewards"] = fragment.columns["rewards"] * float("nan")
    with pytest.raises(RollcastError, match="not finite in update 14"):
        run.update(fragments)
    run.writer.conclude("failed", "not finite")
    resumed = LocalRun(tmp_path, *TASKS[name])
    assert resumed.state.version == 13
    assert resumed.finish()["weights_sha256"] == local(*TASKS[name], "steps=2048").finish()["weights_sha256"]


@pytest.mark.long
@pytest.mark.parametrize("layout", [[], ["--inference-servers", 1]])
@pytest.mark.exact
def test_a_stuck_replica_is_restarted(tmp_path, layout):
    flags = arguments("discrete", "steps=1024", f"policy.factory={network('Sticks')}")
    environment = os.environ | {"STICK_ONCE": str(tmp_path / "marker")}
    done = command(
        "train",
        *flags,
        *layout,
        "--env-servers",
        1,
        "--peer-timeout",
        1,
        "--out",
        tmp_path / "run",
        env=environment,
    )
    assert "The network hung" in done.stderr and json.loads(done.stdout)["exact"]


@pytest.mark.long
def test_a_hung_server_ends_although_it_is_pid_1(cluster, tmp_path):
    alone = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace needs root")
    settings = ("env.kwargs.fault=hang", "env.kwargs.at=3", "env.step_timeout=1")
    cluster.learner(env("Faulty"), *runs.sets(*SMALL, *settings))
    server = [*alone, *runs.command("env-server", "--own-inference", "--learner", cluster.address)]
    done = subprocess.run(server, capture_output=True, text=True, timeout=120)
    assert done.returncode == 128 + signal.SIGABRT


@pytest.mark.long
def test_a_run_goes_on_when_its_reader_leaves(tmp_path):
    flags = arguments("discrete", "steps=4096")
    launcher = subprocess.Popen(
        runs.command("train", *flags, "--out", tmp_path), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    launcher.stdout.readline()
    launcher.stdout.close()
    assert launcher.wait(120) == 0 and read_json(tmp_path / "summary.json")["status"] == "finished"


def test_ctrl_z_pauses_all_and_a_hangup_saves(cluster):
    launcher = cluster.train(*ENDLESS, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    cluster.wait_for_updates(2)
    family = [psutil.Process(pid) for pid in (launcher.pid, *(s["pid"] for s in runs.services(cluster.out)))]
    launcher.send_signal(signal.SIGTSTP)
    runs.wait_for(lambda: all(p.status() == psutil.STATUS_STOPPED for p in family), "all to pause")
    launcher.send_signal(signal.SIGCONT)
    cluster.wait_for_updates(runs.updates(cluster.out) + 2)
    launcher.send_signal(signal.SIGHUP)
    assert launcher.wait(60) == 129 and cluster.summary["updates"] == runs.updates(cluster.out)
    assert "warning" not in launcher.log()


@pytest.mark.parametrize("moment", ["imports", "children"])
def test_ctrl_c_during_start_up_is_quiet(cluster, moment):
    if moment == "imports" and not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("this system does not show what a process has loaded")
    launcher = cluster.train(*ENDLESS, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process = psutil.Process(launcher.pid)
    loading = lambda: any("pydantic" in mapping.path for mapping in process.memory_maps())  # noqa: E731
    runs.wait_for(loading if moment == "imports" else process.children, moment, every=0.002)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) in (130, -signal.SIGINT) and "Traceback" not in launcher.log()


def test_ctrl_c_waits_for_the_end_of_an_import_that_would_swallow_it(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept BaseException:\n    pass\n"
    )
    program = (
        "import signal, time; from rollcast.cli import app, main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "app.run_command = lambda _: [__import__('greedy'), *(time.sleep(0.01) for _ in range(6000))] and 0\n"
        "main.main()"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 130


def test_the_stall_deadline_uses_the_resolved_group_size():
    settings = settings_for("CartPole-v1", "env.count=512")
    config, spec = resolved(settings)
    learner = Coordinator(1, validate(settings), Provenance(spec=spec), (1, 1), 0)
    learner.begin(Schema(config, spec, OUTPUTS), {0: None}, [None] * config.groups, 0)
    learner.receive(b"x", m.ServerHello(name="x", own_inference=True), 0)
    learner.rollouts.leases.join(b"x", 0)
    learner.tick(60)
    for group_size, stays in ((config.env.group_size - 1, True), (config.env.group_size + 1, False)):
        learner.tick(60 + STALL_SECONDS + 60 * group_size)
        assert bool(learner.servers) == stays


def test_a_worker_that_does_not_know_a_key_is_turned_away_and_both_say_why(cluster, capsys):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 0, 60_000
        router.bind(f"tcp://{cluster.address}")
        server = cluster.worker("env-server")
        peer, *_ = router.recv_multipart()
        newer = m.Inspect(incarnation=1, settings={"env": {"id": "CartPole-v1", "novel": 1}}, probe=False)
        router.send_multipart([peer, *codec.encode(newer)])
        failure = codec.decode(router.recv_multipart()[1:])
        assert server.wait(60) == 2 and "env.novel" in server.log()
    learner = Coordinator(1, validate({}), Provenance(), (1, 1), 0)
    for message in (m.ServerHello(name="old"), failure):
        learner.receive(b"x", message, 0)
    assert not learner.servers and "env.novel" in capsys.readouterr().err


def test_only_rollcasts_own_files_are_pruned(tmp_path):
    settings = (*TASKS["sac"], "steps=4096", "checkpoint.every_seconds=0", "checkpoint.keep=2")
    LocalRun(tmp_path, *settings).finish(3)
    newest = RunFolder(tmp_path).checkpoints()[-1]
    backup = shutil.copytree(newest, f"{newest}.keep")
    theirs = [newest.with_suffix(".tgz"), newest / "notes.txt", tmp_path / "checkpoints/replay/README"]
    theirs.append(tmp_path / "policies/step-1 copy.safetensors")
    for file in theirs:
        file.write_text("mine")
    assert LocalRun(tmp_path, *settings).finish()["exact"]
    assert all(file.read_text() == "mine" for file in theirs)
    chunks = read_json(tmp_path / backup / "state.json")["state"]["chunks"]
    assert all(list(tmp_path.glob(f"checkpoints/replay/*-{chunk['sha256'][:12]}.*")) for chunk in chunks)


@pytest.mark.parametrize(
    ("role", "name"), [("train", "summary.json"), ("train", "status.json"), ("learner", "services.json")]
)
def test_another_tools_files_are_refused_by_name(tmp_path, role, name):
    (tmp_path / name).write_text('{"accuracy": 0.9}')
    done = command(role, "CartPole-v1", "--out", tmp_path)
    assert done.returncode == 2 and name in done.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, '{"accuracy": 0.9}')]


@pytest.mark.long
def test_rerunning_a_finished_run_writes_nothing(tmp_path):
    flags = arguments("discrete", "steps=256", "eval.every_steps=128", "eval.episodes=1")
    summary = runs.train(tmp_path, *flags)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert runs.train(tmp_path, *flags) == summary
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.long
def test_a_run_whose_folder_is_moved_stops_with_its_checkpoint_whole(cluster, tmp_path):
    launcher = cluster.train(*arguments("sac", "steps=1e9", "checkpoint.every_seconds=0"))
    cluster.wait_for_updates(4)
    moved = cluster.out.rename(tmp_path / "moved")
    assert launcher.wait(60) == 1 and not cluster.out.exists()
    assert "was moved" in launcher.log()
    assert LocalRun(moved, "Pendulum-v1").finish(2)["exact"]


def test_a_damaged_old_chunk_can_be_left_out(tmp_path):
    settings = (*TASKS["sac"], "steps=2048", "checkpoint.every_seconds=0")
    LocalRun(tmp_path, *settings).finish(8)
    chunk = sorted(tmp_path.glob("checkpoints/replay/*"))[1]
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    with pytest.raises(RollcastError, match=r"checkpoint\.accept_damage=true"):
        LocalRun(tmp_path, *settings)
    run = LocalRun(tmp_path, *settings, "checkpoint.accept_damage=true")
    assert len(run.algorithm.buffer) == 7 * 128
    assert "128 transitions" in run.finish(1)["inexact_reasons"][0]
    assert LocalRun(tmp_path, *settings).finish()["status"] == "finished"


@pytest.mark.parametrize("bit", [1, 2, 4])
def test_a_flipped_format_number_falls_back(tmp_path, bit):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=256", "checkpoint.every_seconds=0").finish()
    state = RunFolder(tmp_path).checkpoints()[-1] / "state.json"
    state.write_text(state.read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT ^ bit}'))
    assert LocalRun(tmp_path, *TASKS["discrete"]).state.version == 1


def test_evaluations_of_abandoned_weights_are_cut_back(tmp_path):
    settings, folder = (*TASKS["discrete"], "eval.every_steps=128"), RunFolder(tmp_path)
    LocalRun(tmp_path, *settings, "steps=1024").finish(2)
    killed = LocalRun(tmp_path, *settings)
    for _ in range(3):
        killed.update()
    write_evaluations(
        folder, {steps: Evaluation(steps, 0.0, 1, 0, {}) for steps in folder.policy_steps()}, killed.config
    )
    assert rollcast.load(tmp_path, "best").steps == 640
    LocalRun(tmp_path, *settings, "steps=2048").finish(1)
    assert list(read_evaluations(folder)) == [128, 256] and folder.policy_steps() == [128, 256, 384]
    assert rollcast.load(tmp_path, "best").steps == 256
