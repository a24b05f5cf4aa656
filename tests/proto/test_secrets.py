"""What counts as a secret, in settings and in text. Every secret here is made up."""

import json
from urllib.parse import quote

import numpy as np
import pytest

from rollcast_config.algorithms import config_model
from rollcast_config.settings import known_keys, storable
from rollcast_proto import secrets
from rollcast_proto.arguments import untagged
from rollcast_proto.errors import RollcastError
from rollcast_proto.secret_forms import suspicion_of
from rollcast_proto.secrets import (
    HIDDEN,
    find_secrets,
    has_secrets,
    learn_secrets,
    scrubbed,
    with_secrets,
    without_secrets,
)

SECRET = "Zq7-madeUp-41x"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", frozenset())


def test_some_keys_hide_any_text_and_others_whatever_is_no_name():
    certain = "api_key apiKey X-API-Key HF_TOKEN db_password client_secret openai_key pwd PGPASSWORD db_pass "
    for key in (
        certain
        + "apikey api_keys api_key_2 aws_secret_access_key cookie bot_token access_token_v2 token_prod"
    ).split():
        assert without_secrets({key: "plain"}) == {key: HIDDEN}
    for key in ("key", "weather_key", "signature", "session_id"):
        for value in (SECRET, "hunter2hunter2", "0123456789abcdef", "correct-horse-battery", 12345678):
            assert without_secrets({key: value}) == {key: HIDDEN}
        for name in ("name", "robot0_eef_pos", "ArrowUp", "sensors/lidar.0", "F1", 7):
            assert without_secrets({key: name}) == {key: name}


def test_a_secret_beside_its_name_or_with_any_sign_in_a_url_is_hidden():
    given = {"headers": [("x-api-key", SECRET)], "variables": [{"name": "DB_PASSWORD", "value": SECRET}]}
    hidden = without_secrets(storable("env.kwargs", given | {"url": f"postgres://u:p@s/{SECRET}@db/x"}))
    assert SECRET not in str(hidden) and "DB_PASSWORD" in str(hidden) and hidden["url"].endswith("@db/x")


def test_harmless_settings_stay():
    harmless = {
        **{
            "sort_key": "name",
            "obs_key": "wrist-rgb-224x224",
            "rng_key": 123456789,
            "info_keys": ["token", "cost"],
        },
        **{"task_key": "pick-place-v2", "level_key": "8x8-slippery"},
        **{"pad_token": 0, "eos_token": "</s>", "bos_token": 128000, "max_tokens": 10**6, "token": None},
        **{"secretary": "x", "keyboard": "us-intl", "render_pass": "depth", "has_key": True, "bypass": "a-b"},
        **{"id": "secret.py:Token", "image": "sim:v2@sha256:0a1b", "model": "hf_small", "mail": "a@b.org"},
        **{"url": "http://me@host:8080/a?to=a@b.org&sort_key=name", "template": "/step?token={token}"},
        **{"prompt": "Find the key: it is red. You are the bearer of news.", "door_key": np.float32([1, 2])},
    }
    stored = storable("env.kwargs", harmless)
    assert without_secrets(stored) == stored and not has_secrets(stored)
    assert not [key for key in known_keys(config_model("ppo")) if suspicion_of(key)]


@pytest.mark.parametrize(
    "form",
    [
        "postgres://name:{}@host:5432/db",
        "redis://:{}@host",
        "name:{}@tcp(host:3306)/db",
        "jdbc:oracle:thin:name/{}@host",
        "https://host/step?id=3&key={}&page=2",
        "https://host/?next=/a?access_token={}",
        "https://host/blob?sv=1&sig={}",
        "Server=db;Uid=me;Pwd={};Encrypt=yes",
        "AccountName=me;AccountKey={}",
        "host=db password={} user=me",
        "host=db password='{}'",
        "Bearer {}",
        "Authorization: Basic {}",
        "X-API-Key: {}",
        "sim --fast --password {} --seed 3",
        "refused: {{'api_key': '{}'}}",
        '{{"login": {{"token": "{}"}}, "tries": 3}}',
    ],
)
def test_a_secret_is_known_by_its_form_and_the_rest_of_the_text_stays(form):
    given, hidden = {"setting": form.format(SECRET)}, {"setting": form.format(HIDDEN)}
    assert without_secrets(given) == scrubbed(given) == scrubbed(hidden) == hidden
    assert with_secrets(hidden, given) == given and with_secrets(hidden, {"setting": "other"}) == hidden
    assert find_secrets(hidden)[0] == ("setting", HIDDEN)
    learn_secrets(given)
    assert scrubbed(f"bad login {SECRET}.") == f"bad login {HIDDEN}."


def test_passwords_of_any_characters_and_well_known_tokens():
    for password in ("p@ss", "a/b#c?d", "123456", "x:y"):
        assert scrubbed(f"at db://me:{password}@host/a") == f"at db://me:{HIDDEN}@host/a"
    for password in ("two words", "{a;b}"):
        assert scrubbed(f"Uid=me;Pwd={password};Db=x") == f"Uid=me;Pwd={HIDDEN};Db=x"
    for prefix in ("sk-", "ghp_", "hf_", "glpat-", "xoxb-", "AIza", "eyJabcdefgh.ijklmnopq."):
        assert scrubbed(f"got {prefix}{'a1' * 18}, sorry") == f"got {HIDDEN}, sorry"
    marks = "-" * 5
    assert "MADEUP" not in scrubbed(f"{marks}BEGIN PRIVATE KEY{marks}\nMADEUP\nMADEUP=\n{marks}END")


def test_a_secret_may_be_digits_in_a_tuple_in_a_command_line_or_repeated():
    def settings(number, text):
        return {"password": number, "auth": (text, text), "argv": ["--token", text], "path": f"/v1/{text}/go"}

    hidden = without_secrets(given := storable("env.kwargs", settings(12345678, SECRET)))
    assert untagged(hidden) == settings(HIDDEN, HIDDEN) and with_secrets(hidden, given) == given


def test_what_an_earlier_release_hid_comes_back_though_it_is_harmless():
    assert has_secrets({"pad_token": HIDDEN})
    assert with_secrets({"pad_token": HIDDEN}, {"pad_token": "<pad>"}) == {"pad_token": "<pad>"}


def test_a_secret_that_has_been_seen_is_hidden_however_it_is_quoted(monkeypatch):
    learn_secrets({"pwd": (odd := 'a "b"/\tc'), "password": 123456})
    monkeypatch.setenv("WEATHER_API_KEY", SECRET)
    monkeypatch.setenv("ROLLCAST_KEY", "/state/run.key")
    for text in (odd, repr(odd)[1:-1], quote(odd, ""), SECRET, "123456"):
        assert scrubbed(f"no {text} here") == f"no {HIDDEN} here"
    assert SECRET not in repr(RollcastError(SECRET))
    assert scrubbed(kept := "/state/run.key took 0.123456 s for 91234567 steps") == kept
    line = json.dumps({"event": f"?key={SECRET}", "steps": 123456, "token": 0.5}) + "\n"
    assert json.loads(scrubbed(line)) == {"event": f"?key={HIDDEN}", "steps": 123456, "token": 0.5}
