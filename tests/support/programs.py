"""Other projects' programs, which the deployment tests run."""

import shutil
import subprocess

import pytest

from benchmarks.runs import ROOT


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed: see .ci/install-tools")
    return [name, *map(str, arguments)]


def attempt(command, **options):
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})


def output(command, **options):
    done = attempt(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def docker(*arguments):
    return output(tool("docker", *arguments)).strip()


def require_engine():
    if (done := attempt(tool("docker", "info", "--format", "{{.ID}}"))).returncode or not done.stdout.strip():
        pytest.skip(f"no Docker engine answers: {done.stderr.strip()}")
