"""The codec, and real services under bad messages and wrong keys."""

import json
import signal

import msgpack
import numpy as np
import pytest
import zmq
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from benchmarks import runs
from rollcast.run_settings import describe_run
from rollcast_learner import service as learner_service
from rollcast_learner.options import LearnerOptions
from rollcast_learner.workers import source
from rollcast_proto import codec
from rollcast_proto import messages as m
from rollcast_proto.checks import Checks
from rollcast_proto.errors import ProtocolError
from rollcast_proto.seeding import env_seed
from rollcast_runtime.keys import Key, generate_key
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions
from tests.support.cluster import get, metric, rollcast
from tests.support.envs import env
from tests.support.inprocess import settings_for

ENDLESS = ["CartPole-v1", "--steps", "1e9", *runs.sets("ppo.epochs=1")]
REQUEST = m.Request(group=0, lease=1, step=2, version=3, observations=[np.ones((8, 4), np.float32)])
JUNK = st.recursive(
    st.none()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | st.builds(msgpack.ExtType, st.integers(0, 4), st.binary()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(
    arrays.arrays(st.sampled_from(["?", "u1", "i8", "f4", "f8"]), arrays.array_shapes(min_dims=0, min_side=0))
)
def test_arrays_survive(array):
    for layout in (array, array.T):
        copy = codec.decode([*map(bytes, codec.encode(m.Weights(version=1, values=layout)))]).values
        assert (copy.dtype, copy.shape, copy.tobytes()) == (layout.dtype, layout.shape, layout.tobytes())


@pytest.mark.parametrize("frames", [1, 400])
def test_images_shrink_without_loss_and_noise_does_not_grow(frames):
    noise = np.random.default_rng(0).integers(256, size=(frames, 4, 84, 84), dtype=np.uint8)
    for image, most in ((noise // 255, noise.size / 5), (noise, noise.size + 200)):
        sent = [
            *map(bytes, codec.encode(REQUEST.model_copy(update={"observations": [image]}), compress=True))
        ]
        assert sum(map(len, sent)) < most and np.array_equal(codec.decode(sent).observations[0], image)
        for last in (sent[-1][:-1], zstandard.compress(bytes(1 << 24))):
            with pytest.raises(ProtocolError):
                codec.decode([*sent[:-1], last])


def test_large_arrays_and_large_headers_are_chunked():
    value = [np.arange(700_000).reshape(7, -1).T, "x" * 3_000_000, np.ones(9000)]
    frames = codec.encode(m.Result(number=1, value=value))
    assert max(map(len, frames)) == codec.FRAME_BYTES
    assert all(map(np.array_equal, codec.decode(list(map(bytes, frames))).value, value))
    for broken in (frames[:-1], [*frames, b"x"], [bytes(codec.FRAME_BYTES + 1)], []):
        with pytest.raises(ProtocolError):
            codec.decode(list(map(bytes, broken)))


def decodes_or_is_refused(frames):
    try:
        return isinstance(codec.decode(frames), m.Message)
    except ProtocolError as error:
        return bool(str(error))


@settings(max_examples=300)
@given(st.lists(st.binary(), max_size=3), st.integers(0, 200), st.binary(max_size=4))
def test_any_bytes_decode_or_are_refused(frames, place, patch):
    [header] = codec.encode(REQUEST)
    assert decodes_or_is_refused(frames)
    assert decodes_or_is_refused([header[:place] + patch + header[place + len(patch) :]])


@settings(max_examples=300)
@given(st.sampled_from(sorted(m.MESSAGES)), st.data())
def test_any_fields_decode_or_are_refused(kind, data):
    fields = data.draw(st.dictionaries(st.sampled_from(sorted(m.MESSAGES[kind].model_fields)), JUNK))
    assert decodes_or_is_refused([msgpack.packb([m.PROTOCOL_VERSION, kind, fields])])


def test_every_array_of_a_fragment_is_checked(local):
    run = local(env("Recall"), "policy.recurrent=gru", "env.count=4")
    good, checks = run.collect()[0], Checks(run.state.schema)
    wrong = [
        (name, bad)
        for name, a in vars(good).items()
        if isinstance(a, np.ndarray)
        for bad in (a[1:], a.astype("i2"))
    ]
    wrong += [
        ("group", 9),
        ("frames", good.frames[:1]),
    ]
    for name, a in good.columns.items():
        changes = [a[1:], a.astype("i2"), *[a + 9] * (name in ("ends", "actions"))]
        wrong += [("columns", good.columns | {name: bad}) for bad in changes]
        wrong += [("columns", {other: own for other, own in good.columns.items() if other != name})]
    for name, bad in wrong:
        with pytest.raises(ProtocolError):
            checks.fragment(good.model_copy(update={name: bad}))


def test_nothing_is_lost_repeated_or_shifted_through_the_sockets(cluster, monkeypatch):
    """The learner runs here, so that its horizons can be read. Each observation says where it came from."""
    horizons, real = [], source.Horizon
    monkeypatch.setattr(
        source, "Horizon", lambda *arguments: horizons.append(real(*arguments)) or horizons[-1]
    )
    workers = [cluster.worker(role) for role in ("env-server", "env-server", "inference", "inference")]
    asked = settings_for(
        env("Trace"), "steps=770", "env.count=7", "env.group_size=2", "rollout.horizon=11", "rollout.lag=1"
    )
    plan = LearnerOptions(asked, RunFolder(cluster.out), cluster.address, "cpu", expected=(2, 2))
    assert learner_service.serve(ServiceOptions(), plan, lambda config: None, describe_run) == 0
    assert [worker.wait(60) for worker in workers] == [0] * 4 and len(horizons) == 10
    for index in range(7):
        name, episode, t = env_seed(0, 7, index, 0) >> 8, 0, 0
        for horizon in horizons:
            seen, reached = horizon.observations[0][:, index], horizon.next_observations[0][:, index]
            for step in range(11):
                assert seen[step].tolist() == [name, episode, t] and reached[step].tolist() == [
                    name,
                    episode,
                    t + 1,
                ]
                assert horizon.rewards[step, index] == name * 1000 + t * 10 + int(
                    horizon.actions[step, index, 0]
                )
                over = t + 1 == 3 + (name + episode) % 7
                assert horizon.ends[step, index] == over * (
                    m.End.TERMINATED if episode % 2 else m.End.TRUNCATED
                )
                episode, t = (episode + 1, 0) if over else (episode, t + 1)


@pytest.fixture
def dealer():
    with zmq.Context() as context:
        sockets = []

        def connect(address, **options):
            sockets.append(socket := context.socket(zmq.DEALER))
            for name, value in {"linger": 0, "rcvtimeo": 30_000, **options}.items():
                setattr(socket, name, value)
            socket.connect(f"tcp://{address}")
            return socket

        yield connect
        for socket in sockets:
            socket.close()


def test_bad_messages_are_dropped_and_counted_and_the_run_goes_on(cluster, dealer):
    inference = cluster.port()
    services = {
        cluster.address: cluster.learner(*ENDLESS),
        inference: cluster.worker("inference", "--bind", inference),
    }
    cluster.worker("env-server")
    cluster.wait_for_updates(1)
    junk = [
        [b""],
        [b"\xc1", b"more"],
        [msgpack.packb([m.PROTOCOL_VERSION, "Fragment", {}])],
        [bytes(3 * codec.FRAME_BYTES)],
    ]
    for address, service in services.items():
        dealer(address).send(bytes(70 * codec.FRAME_BYTES))  # so large that libzmq hangs up
        socket = dealer(address)
        for frames in (*junk, codec.encode(REQUEST), [msgpack.packb([99, "ServerHello", {}])]):
            socket.send_multipart(frames)
        assert "protocol 99" in codec.decode(socket.recv_multipart()).reason
        assert metric(service.http, "rollcast_dropped_messages_total", reason="malformed") == len(junk) + 1
        runs.wait_for(
            lambda s=service: metric(s.http, "rollcast_dropped_messages_total", reason="stale"), "a count"
        )
    cluster.wait_for_updates(runs.updates(cluster.out) + 2)


def test_only_holders_of_the_whole_key_get_work(cluster, dealer, tmp_path):
    ours, other, public = (tmp_path / name for name in ("ours.key", "other.key", "public.key"))
    assert rollcast("keygen", ours).returncode == 0 and ours.stat().st_mode & 0o777 == 0o600
    generate_key(other)
    key, inference = Key.read(ours), cluster.port()
    public.write_text(json.dumps({"server_public": key.server_public.decode()}))
    learner = cluster.learner(*ENDLESS, "--key", ours)
    replica = cluster.worker("inference", "--key", ours, "--bind", inference)
    cluster.worker("env-server", "--key", ours)
    cluster.wait_for_updates(1)
    for flags in (["--key", other], []):
        stranger = cluster.worker("env-server", *flags)
        runs.wait_for(lambda stranger=stranger: "--key" in stranger.log(), "a hint at the cause")
        stranger.send_signal(signal.SIGTERM)
        assert stranger.wait(30) == 143
    half = rollcast("env-server", "--learner", cluster.address, "--key", public)
    assert half.returncode == 2 and "public key alone is not enough" in half.stderr
    for address, service in ((cluster.address, learner), (inference, replica)):
        before = metric(service.http, "rollcast_dropped_messages_total", reason="handshake")
        own = zmq.curve_keypair()
        socket = dealer(
            address, curve_serverkey=key.server_public, curve_publickey=own[0], curve_secretkey=own[1]
        )
        socket.send_multipart(codec.encode(m.ReplicaHello(name="stranger", address="", cuda=False)))
        runs.wait_for(
            lambda s=service, n=before: (
                metric(s.http, "rollcast_dropped_messages_total", reason="handshake") > n
            ),
            "a refusal",
        )
        assert not socket.poll(0)
    status = json.loads(get(learner.http, "/status")[1])
    assert len(status["env_servers"]) == len(status["replicas"]) == 1 and "another key" in learner.log()
    shown = "".join(get(learner.http, path)[1] for path in ("/status", "/metrics", "/readyz")) + learner.log()
    assert not any(value.decode() in shown for value in vars(key).values())


def test_other_env_code_is_turned_away_with_the_reason_on_both_sides(cluster, tmp_path):
    for folder, comment in (("ours", ""), ("theirs", "# changed")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "game.py").write_text(
            f"import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1'){comment}\n"
        )
    learner = cluster.learner("game.py:make")
    cluster.worker("env-server", cwd=tmp_path / "ours")
    runs.wait_for(lambda: "an env server joined" in learner.log(), "the first server")
    stranger = cluster.worker("env-server", cwd=tmp_path / "theirs")
    assert stranger.wait(60) == 2
    assert all("copy of the env's code" in process.log() for process in (learner, stranger))
