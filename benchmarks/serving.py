"""Requests a second of `rollcast serve` and its peers, each on one core, with `wrk` on another.

python -m benchmarks.serving [--servers rollcast fastapi ray log] [--seconds 5] [--rounds 3] [--memory]

The policy is HalfCheetah's 64×64 network. Everything runs in a network namespace, so it needs root.
--memory sends a million requests, each with an id and a session of its own, to a recurrent policy.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import rollcast
from benchmarks import runs
from benchmarks.speed import module, peer_python

OBSERVATION = [round(0.37 * n % 1 - 0.5, 6) for n in range(17)]
SCRIPT = """
wrk.method, wrk.headers["Content-Type"], wrk.body = "POST", "application/json", '%s'
done = function(summary, latency)
  print("RESULT", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), summary.errors.status)
end
"""
UNIQUE = """
local count = 0
request = function()
  count = count + 1
  local name = os.time() .. "-" .. count
  return wrk.format(nil, nil, nil, '{"reset":true,"id":"' .. name .. '","session":"' .. name .. '",' .. wrk.body:sub(2))
end
"""


def load(script, port, callers, seconds):
    """The requests, their rate, and the median and the 99th percentile in milliseconds."""
    command = [
        "taskset",
        "-c",
        "1",
        "wrk",
        "-t1",
        f"-c{callers}",
        f"-d{seconds}s",
        "-s",
        script,
        f"http://127.0.0.1:{port}/act",
    ]
    found = re.search("RESULT(.*)", subprocess.run(command, capture_output=True, text=True).stdout)
    count, microseconds, median, slowest, failures = map(float, found[1].split()) if found else [0] * 5
    return (
        None if failures or not count else (count, count / microseconds * 1e6, median / 1000, slowest / 1000)
    )


@contextlib.contextmanager
def started(command, script, port):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "ORT_DISABLE_TELEMETRY": "1"}
    options = {
        "env": os.environ | quiet,
        "cwd": runs.ROOT,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    process = subprocess.Popen(["taskset", "-c", "0", *map(str, command)], **options)
    try:
        runs.wait_for(lambda: load(script, port, 4, 1), "the server", 300, 1)
        yield psutil.Process(process.pid)
    finally:
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in family:
            with contextlib.suppress(psutil.Error):
                child.send_signal(signal.SIGKILL)


def measure_memory(folder, script):
    rollcast.Agent.new("HalfCheetah-v5", {"policy": {"recurrent": "gru"}}).save(
        file := folder / "gru.safetensors"
    )
    script.write_text(script.read_text() + UNIQUE)
    with started(runs.command("serve", file, "--http", "127.0.0.1:8000"), script, 8000) as server:
        sent = 0
        while sent < 1_000_000:
            sent += load(script, 8000, 64, 15)[0]
            time.sleep(1)  # so that no name comes again
            print(f"{sent:>10,.0f} requests: {server.memory_info().rss / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--servers", nargs="*", default=["rollcast", "log", "fastapi", "ray"])
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    ray = peer_python("ray-serve") if "ray" in options.servers and not options.memory else None
    if not options.inside:
        inside = 'ip link set lo up && ip address add 10.9.9.9/24 dev lo && ip route add default dev lo && exec "$@"'
        os.execvp(
            "unshare",
            [
                "unshare",
                "--net",
                "sh",
                "-c",
                inside,
                "-",
                *module(sys.executable, "serving", "--inside", *sys.argv[1:]),
            ],
        )
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        file, onnx, script = folder / "policy.safetensors", folder / "policy.onnx", folder / "post.lua"
        script.write_text(SCRIPT % json.dumps({"observation": OBSERVATION}))
        if options.memory:
            return measure_memory(folder, script)
        rollcast.Agent.new("HalfCheetah-v5").save(file)
        rollcast.export(file, onnx=onnx)
        commands = {
            "rollcast": lambda port: runs.command("serve", file, "--http", f"127.0.0.1:{port}"),
            "log": lambda port: [*commands["rollcast"](port), "--sample", "--log", folder / "log"],
            "fastapi": lambda port: module(sys.executable, "peers.onnx_servers", "fastapi", onnx, port),
            "ray": lambda port: module(ray, "peers.onnx_servers", "ray", onnx, port),
        }
        # Ray's idle processes would take time from the others, so it comes last, and alone.
        for names in ([own for own in options.servers if own != "ray"], ["ray"] * bool(ray)):
            ports = {name: 8000 + options.servers.index(name) for name in names}
            for name, port in ports.items():
                stack.enter_context(started(commands[name](port), script, port))
            rounds = [
                {
                    name: (*load(script, port, 64, options.seconds), *load(script, port, 1, 1))
                    for name, port in ports.items()
                }
                for _ in range(options.rounds)
            ]
            for name in names:
                _, rate, _, slowest, _, _, alone, _ = map(
                    statistics.median, zip(*(own[name] for own in rounds), strict=True)
                )
                print(
                    f"{name:<9} 64 callers: {rate:>7,.0f} a second, 99th percentile {slowest:.1f} ms; one caller: {alone:.2f} ms",
                    flush=True,
                )
            stack.close()


if __name__ == "__main__":
    main()
