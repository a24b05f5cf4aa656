"""The examples of envs that wait, against a real browser and a real server, and GRPO."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks import runs
from tests.support.cluster import alive, get

pytestmark = pytest.mark.long
WAITING, ALGORITHMS = runs.ROOT / "examples/waiting", runs.ROOT / "examples/algorithms"
SMALL = ("ppo.epochs=2", "ppo.minibatch=32", "rollout.lag=1", "rollout.horizon=8")


def serve(cluster, address, path, *arguments):
    server = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    cluster.callback(lambda: (server.kill(), server.wait()))
    runs.wait_for(lambda: get(address, path)[0] == 200, "the example's server")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_web_page_trains_in_chromium_which_is_then_gone(cluster):
    address = cluster.port()
    serve(
        cluster,
        address,
        "/counter.html",
        "-m",
        "http.server",
        address.port,
        "-b",
        address.host,
        "-d",
        WAITING,
    )
    settings = runs.sets(*SMALL, "env.count=4", "steps=96", f"env.kwargs.url=http://{address}/counter.html")
    launcher = cluster.train(f"{WAITING}/web_page.py:WebPage", *settings, "--env-servers", 1)
    cluster.wait_for_updates(1)
    browser = [own.pid for own in psutil.Process(launcher.pid).children(True) if "chromium" in own.name()]
    assert launcher.wait(120) == 0 and cluster.summary["exact"] and browser
    assert {row["r"] for row in runs.rows(cluster.out / "monitor.csv")} == {"0.0", "1.0"}
    runs.wait_for(lambda: not any(map(alive, browser)), "the browser to end", 20)


def test_many_sessions_of_an_openenv_server_give_the_weights_of_a_local_env(cluster, local):
    address, settings = cluster.port(), (*SMALL, "env.count=64", "steps=4096")
    serve(cluster, address, "/health", WAITING / "openenv_server.py", address.port)
    flags = runs.sets(*settings, f"env.kwargs.url=http://{address}")
    assert runs.train(cluster.out, f"{WAITING}/openenv_client.py:Session", *flags, "--env-servers", 1)[
        "exact"
    ]
    reference = local("benchmarks.waiting_envs:Waits", *settings, "env.kwargs.mean=0")
    reference.finish()
    assert runs.outcome(cluster.out) == runs.outcome(reference.out)


TINY_MODEL = """
import sys, tokenizers
sys.modules["torchvision"] = None
import torch, transformers
words = ["?", *"1234567", "higher", "lower", "no"]
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer.save(f"{sys.argv[1]}/tokenizer.json")
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
torch.manual_seed(0)
config = transformers.LlamaConfig(vocab_size=len(words), **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""


def test_grpo_trains_a_language_model_to_the_same_weights_through_kills(cluster, tmp_path):
    assert len((ALGORITHMS / "grpo.py").read_text().splitlines()) < 100
    subprocess.run([sys.executable, "-c", TINY_MODEL, tmp_path], check=True)
    model = f"grpo.model={tmp_path}", f"env.kwargs.tokenizer={tmp_path}/tokenizer.json", "grpo.lr=0.03"
    settings = runs.sets(
        *model, "checkpoint.every_seconds=0", f"algo={ALGORITHMS}/grpo.py:GRPO", "steps=4800"
    )
    arguments = f"{ALGORITHMS}/guessing.py:Guessing", *settings
    launcher = cluster.train(*arguments, "--env-servers", 1)
    for update, role in ((3, "env-server"), (6, "learner")):
        cluster.wait_for_updates(update)
        os.kill(runs.services(cluster.out, role)[0]["pid"], signal.SIGKILL)
    assert launcher.wait(200) == 0 and cluster.summary["exact"] and cluster.summary["recoveries"]
    runs.train(tmp_path / "undisturbed", *arguments, "--debug")
    assert runs.outcome(cluster.out) == runs.outcome(tmp_path / "undisturbed")
    returns = [float(row["r"]) for row in runs.rows(cluster.out / "monitor.csv")]
    assert len(returns) == 32 * 50 and sum(returns[-400:]) > sum(returns[:400])
