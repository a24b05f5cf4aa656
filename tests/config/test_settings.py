"""Configs as people save and type them."""

import inspect
import os
import tomllib

import gymnasium as gym
import pytest
import tomli_w

import rollcast as api
from benchmarks.runs import ROOT
from rollcast.flags import parse_duration
from rollcast.run_settings import gather_settings
from rollcast.sweeps.trials import parse_varied
from rollcast_config.algorithms import config_model
from rollcast_config.migrations import MIGRATIONS
from rollcast_config.reading import MAX_FILE_BYTES, read_settings
from rollcast_config.resolve import resolve
from rollcast_config.settings import known_keys, nested, to_toml
from rollcast_proto.config import FACTS
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import FORMAT
from tests.support.cluster import rollcast
from tests.support.envs import env
from tests.support.inprocess import resolved, settings_for

TEXTS = {
    "toml": '# naïve\nsteps = 1e6\n[ppo]\nlr = 3e-4\n[env]\nid = "X"\nkwargs = { g = 1e-2 }\n',
    "yaml": "# naïve\nsteps: 1e6\nppo:\n  lr: 3e-4\nenv:\n  id: X\n  kwargs: {g: 1e-2}\nsac:\n",
}


@pytest.mark.parametrize("name", ["a.toml", "A.TOML", "a.yaml", "a.Yml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_every_way_of_saving_gives_the_same_config(tmp_path, name, encoding):
    for newline in ("\n", "\r\n", "\r"):
        (tmp_path / name).write_text(
            TEXTS["toml" if "toml" in name.lower() else "yaml"], encoding, newline=newline
        )
        assert read_settings(tmp_path / name) == {
            "steps": 10**6,
            "ppo": {"lr": 3e-4},
            "env": {"id": "X", "kwargs": {"g": 0.01}},
        }


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "[ppo]\nlearning_rate = 1", "Did you mean ppo.lr"),
        ("a.toml", "[ppo]\nepocs = 1", "ppo.epocs is not a config key. Did you mean ppo.epochs"),
        ("a.toml", "horizon = 1", "Did you mean rollout.horizon"),
        ("a.toml", "steps = 1.5", "steps is 1.5"),
        ("a.toml", "steps = true", "steps is True"),
        ("a.toml", "[ppo]\nlr = nan", "ppo.lr is nan"),
        ("a.toml", "[ppo]\nlr = 0,1", "line 2"),
        ("a.toml", "[ppo]\nlr =\xa00.1", "Line 2 has a no-break space"),
        ("a.yaml", "steps:\xa05\nseed: 1", "Line 1 has a no-break space"),
        ("a.toml", "ppo = 3", "must be a table"),
        ("a.yaml", "sac: {alpha: hot}", "sac.alpha is 'hot'"),
        ("a.yaml", "seed: 1\nseed: 2", "line 2 repeats"),
        ("a.yaml", "- 1", "table of keys"),
        ("a.yaml", "algo:\nsteps: 5", "`algo` is empty"),
        ("a.yaml", "env: {frame_stack: 1e7}", "env.frame_stack is"),
        ("a.yaml", "env: {max_items: 1e9}", "env.max_items is"),
        ("a.yaml", "policy: {item_layers: 1e7}", "policy.item_layers is"),
        ("a.yaml", "env: {kwargs: {blob: !!binary aGk=}}", "env.kwargs.blob"),
        ("a.yaml", "env: {kwargs: {x: {$python: [nonsense]}}}", "must be a list of a kind"),
        ("a.yaml", "n_timesteps: 1e6", "Did you mean steps"),
        ("a.yaml", "ppo: {lr: lin_3e-4}", "ppo.anneal_lr"),
        pytest.param(
            "a.yaml", f"a: &a {'x' * 60_000}\nb: [{'*a,' * 20_000}]", "at most 50,000 values", id="long alias"
        ),
        ("a.yaml", "env: !!python/object:os.system {}", "constructor"),
        ("a.json", "{}", "must end in"),
        pytest.param("a.yaml", BOMB, "at most 50,000 values", id="aliases"),
        pytest.param("a.yaml", "a: &a {b: *a}", "nests more than", id="cycle"),
        pytest.param("a.yaml", "a: " + "[" * 50_000, "nests more than", id="deep yaml"),
        pytest.param("a.toml", "a = " + "[" * 50_000, "nests more than", id="deep toml"),
        pytest.param("a.toml", "a." * 50_000 + "a = 1", "nests more than", id="long key"),
        pytest.param("a.toml", "#" * (MAX_FILE_BYTES + 1), "at most 128 KiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=rf"{name}: .*{words}"):
        read_settings(tmp_path / name)


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1M", "1000k", "1.0E+6", "1,000,000", 1e6])
def test_counts(steps):
    assert gather_settings("X", None, steps=steps)["steps"] == 10**6


def test_flags_beat_the_file_and_the_file_beats_the_preset(tmp_path):
    (file := tmp_path / "a.toml").write_text(
        'seed = 1\n[env]\nid = "CartPole-v1"\n[ppo]\nepochs = 2\nclip = 0.3\n'
    )
    config, _ = resolved(gather_settings(None, file, ["ppo.epochs=3", "policy.recurrent=gru"], seed="2"))
    assert (config.seed, config.ppo.epochs, config.ppo.clip, config.policy.recurrent) == (2, 3, 0.3, "gru")
    file.write_text(to_toml(config))
    assert resolved(read_settings(file))[0] == config


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("count", [1, 3, 7, 100, 1000])
def test_changing_the_count_alone_gives_a_valid_config(count, memory):
    config, _ = resolved(settings_for("CartPole-v1", f"env.count={count}", f"policy.recurrent={memory}"))
    assert [env for group in range(config.groups) for env in config.group_envs(group)] == list(range(count))


def test_atari_pixels_are_standardised_unless_the_network_is_the_users_or_normalising_is_off():
    spec = resolved(settings_for("PongNoFrameskip-v4"))[1]
    asked = [{}, {"factory": "mine:Encoder"}, {"normalize_obs": False}]
    configs = [resolve({"policy": policy}, spec, cuda=False) for policy in asked]
    assert [config.policy.standard_pixels for config in configs] == [True, False, False]


def test_cuda_gets_more_slots_and_no_threads():
    settings = settings_for("CartPole-v1", "env.count=8192", "ppo.minibatch=4096")
    cpu, cuda = (resolve(settings, resolved(settings)[1], cuda=cuda) for cuda in (False, True))
    assert (cpu.inference.slots, cuda.inference.slots) == (1, 128)
    assert (cpu.learner.threads, cuda.learner.threads) == (4, 1)


@pytest.mark.parametrize(
    ("task", "groups"),
    [
        (("CartPole-v1",), 4),
        (("Hopper-v5",), 4),
        (("Hopper-v5", "env.count=256"), 32),
        (("Hopper-v5", "env.count=4096"), 64),
        ((env("Cue"),), 4),
        (("CartPole-v1", "env.vector=true", "env.count=4096"), 4),
    ],
)
def test_there_are_groups_for_many_cores(task, groups):
    assert resolved(settings_for(*task))[0].groups == groups


def test_no_default_follows_the_cores():
    one_core = {min(os.sched_getaffinity(0))}
    printed = [
        rollcast("config", env("Dot"), preexec_fn=limit).stdout
        for limit in (None, lambda: os.sched_setaffinity(0, one_core))
    ]
    assert printed[0] == printed[1] and "threads = 4" in printed[0]


def test_durations():
    assert [parse_duration(text) for text in ("90", "8h", "1h30m", "0.5s")] == [90, 28800, 5400, 0.5]
    with pytest.raises(UsageError):
        parse_duration("soon")


@pytest.mark.parametrize(
    ("header", "scales", "tables"),
    [
        ("", True, False),
        ("extensions = []", False, True),
        ("format = 2", True, True),
        (f"format = {FORMAT}\nextensions = []", True, False),
    ],
)
def test_a_stored_config_is_read_as_it_was_meant(tmp_path, header, scales, tables):
    (file := tmp_path / "config.toml").write_text(f'{header}\nenv.id = "Hopper-v5"')
    for given in (file, tomllib.loads(file.read_text())):
        policy = resolved(gather_settings(None, given))[0].policy
        assert (policy.scale_actions, policy.convolve_tables) == (scales, tables)


def test_every_format_has_a_migration_and_a_later_one_asks_for_an_upgrade():
    assert list(MIGRATIONS) == list(range(2, FORMAT + 1))
    with pytest.raises(UsageError, match="Upgrade"):
        gather_settings("CartPole-v1", {"format": FORMAT + 1})


class Disguised(gym.Env):
    def __init__(self, name):
        inner = gym.make(name)
        self.observation_space, self.action_space = inner.observation_space, inner.action_space
        self.reset, self.step = inner.reset, inner.step


@pytest.mark.parametrize(
    ("name", "algo"), [("CartPole-v1", "ppo"), ("Hopper-v5", "ppo"), ("Hopper-v5", "crossq")]
)
def test_an_env_inside_a_users_class_gets_the_same_config_and_weights(local, name, algo):
    forms = (name,), (f"{__name__}:Disguised", f"env.kwargs.name={name}")
    plain, disguised = (local(*form, f"algo={algo}", "steps=1000") for form in forms)
    unnamed = {"env": {"id", "kwargs"}}
    assert plain.config.model_dump(exclude=unnamed) == disguised.config.model_dump(exclude=unnamed)
    assert plain.finish(1)["weights_sha256"] == disguised.finish(1)["weights_sha256"]


class Narrow(api.PPO):
    presets = {  # noqa: RUF012
        "any": {"policy": {"hidden": [8]}, "ppo": {"lr": 0.5}},
        "low_dimensional": {"ppo": {"epochs": 1}},
    }


def test_a_specific_preset_beats_a_general_one_and_under_one_label_a_subclass_wins():
    small = api.config("CartPole-v1", algo=Narrow)
    assert (small.config.policy.hidden, small.config.ppo.lr, small.config.ppo.epochs) == ([8], 1.5e-3, 1)
    origins = [small.origins[key] for key in ("policy.hidden", "ppo.lr", "ppo.epochs")]
    assert origins == [
        "preset any of Narrow",
        "preset low_dimensional of PPO",
        "preset low_dimensional of Narrow",
    ]
    assert api.config(env("Dot"), algo=Narrow).config.policy.hidden == [512]


def test_sac_has_the_width_for_images():
    spec = resolved(settings_for(env("Dot")))[1].changed(
        action=resolved(settings_for("Pendulum-v1"))[1].action
    )
    assert resolve({"algo": "sac"}, spec, cuda=False).policy.hidden == [512]


@pytest.mark.parametrize(
    ("algo", "steps", "horizon"), [("ppo", 10**6, 128), ("sac", 10**6, 16), ("bc", 20_000, 100)]
)
def test_each_kind_of_algorithm_keeps_its_own_length_and_horizon(algo, steps, horizon):
    config = api.config("Hopper-v5", algo=algo, data="any.npz").config
    assert (config.steps, config.rollout.horizon) == (steps, horizon)


def test_why_gives_each_values_origin_and_no_secret(tmp_path):
    api.Agent.new("Pendulum-v1", {"policy": {"hidden": [9]}}).save(source := tmp_path / "policy.safetensors")
    (file := tmp_path / "a.toml").write_text(
        "seed = 1\nppo = { epochs = 2, clip = 0.3 }\nenv.kwargs.g = 5\n"
        'eval.kwargs = { "a.b" = [1, { c = inf }], api_key = "sk-0123456789abcdef", d = "two\\nlines" }'
    )
    flags = "Pendulum-v1", "--config", file, "--init-from", source, "--seed=1", "--set=ppo.epochs=3"
    why = rollcast("config", *flags, "--set=env.group_size=99", "--set=eval.kwargs.d=1", "--why").stdout
    origins = {line.partition(" = ")[0]: line.rpartition("  # ")[2] for line in why.splitlines()}
    expected = {
        "ppo.gamma": "default",
        "ppo.lr": "preset fine_tuning of PPO",
        "ppo.anchor": "preset fine_tuning of PPO",
        "ppo.minibatch": "default",  # `derive` only passes it on
        "rollout.horizon": "preset long_run of PPO",
        "env.group_size": "derived",
        "policy.hidden": "inherited",
        "ppo.clip": "file",
        'eval.kwargs."a.b"': "file",
        "eval.kwargs.d": "flag",
        "ppo.epochs": "flag",
        "seed": "flag",
    }
    assert {key: origins[key] for key in expected} == expected and not origins.keys() & FACTS.keys()
    plain = api.config("Pendulum-v1", config=file, why=False)
    explained = api.config("Pendulum-v1", config=file, why=True)
    assert tomllib.loads(str(explained)) | {"format": FORMAT} == tomllib.loads(str(plain))
    assert "0123456789" not in why + str(explained) + repr(explained) and "<secret>" in why


def test_why_takes_the_values_of_a_run_that_goes_on_from_its_file(local):
    (run := local("CartPole-v1", "steps=1")).finish()
    longer = api.config("CartPole-v1", out=run.out, steps=5000)
    assert (longer.origins["steps"], longer.origins["ppo.lr"]) == ("flag", "file")
    assert tomllib.loads(str(longer))["resolved"]["extensions"] == [{"at": 1024, "planned": 1}]


@pytest.mark.parametrize("key", FACTS)
def test_a_resolved_fact_is_not_a_setting(tmp_path, key):
    (file := tmp_path / "a.toml").write_text(tomli_w.dumps(nested(key, 2)))
    for attempt in (
        lambda: gather_settings("X", None, [f"{key}=2"]),
        lambda: gather_settings("X", nested(key, 2)),
        lambda: gather_settings("X", file),
        lambda: gather_settings("X", {"format": FORMAT} | nested(key, 2)),
        lambda: parse_varied([f"{key}=[1,2]"], search=False),
    ):
        with pytest.raises(UsageError, match=f"{key} is not a setting"):
            attempt()
    for content in ({}, {"format": FORMAT}):
        with pytest.raises(UsageError, match="the table `resolved`"):
            gather_settings("X", content | {"resolved": nested(key, 2) | {"seed": 1}})


def test_a_runs_file_keeps_its_facts_apart_and_gives_them_back(tmp_path):
    config, _ = resolved(settings_for("mpe2.simple_tag_v4:parallel_env", "policy.central_critic=true"))
    (file := tmp_path / "config.toml").write_text(to_toml(config))
    stored = tomllib.loads(file.read_text())
    assert stored["resolved"]["agents"] == {"acting": 4} and stored["resolved"]["env"]["gives_state"]
    assert "acting" not in stored["agents"] and "extensions" not in stored
    assert resolved(gather_settings(None, file))[0] == config
    assert "resolved" not in str(api.config(config.env.id, config={"policy": {"central_critic": True}}))


def test_the_python_functions_show_and_check_their_options():
    assert {"env", "steps", "max_time", "change", "out"} <= inspect.signature(api.train).parameters.keys()
    with pytest.raises(TypeError, match="stepz"):
        api.train("CartPole-v1", stepz=1)
    for option in ({"device": "tpu"}, {"max_time": "soon"}):
        with pytest.raises(UsageError, match=r"tpu|soon"):
            api.fork("parent", "child", **option)


def test_the_manual_describes_every_key():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8").partition("## Presets")[0]
    rows = [line.split(" | ")[0] for line in page.splitlines() if line.startswith("| `")]
    described = {key for row in rows for key in row.split("`")[1::2]}
    keys = set(known_keys(config_model("ppo")))
    tables = {key.rpartition(".")[0] for key in keys}
    assert keys - tables <= described
