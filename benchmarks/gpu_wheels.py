"""Download into wheels/ what `make gpu-check` needs and a GPU machine with no network lacks.

python -m benchmarks.gpu_wheels [--python VERSION] [--has FILE]
"""

import argparse
import email
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.runs import ROOT

WHEELS = ROOT / "wheels"
TOOLS = ["editables", "hatchling", "hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist"]
USUALLY_THERE = """
absl-py cloudpickle etils filelock fsspec hypothesis matplotlib msgpack numpy onnx onnxruntime
opencv-python-headless packaging pandas pluggy prometheus-client psutil pytest pytest-timeout pytest-xdist
pyyaml rich safetensors tensorboard torch typer
"""
"""What an image for deep learning brings. With --has, a machine's own `pip freeze` stands in its place."""
UNUSED = ["mujoco-studio", "onnxscript"]  # MuJoCo's viewer, and what rsl_rl exports with
OLDEST_GLIBC, NEWEST_GLIBC = 17, 31


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=platform.python_version())
    parser.add_argument("--has", type=Path)
    arguments = parser.parse_args()
    listed = (
        re.findall(r"(?m)^[\w.-]+", arguments.has.read_text()) if arguments.has else USUALLY_THERE.split()
    )
    seen = {"torch", *UNUSED, *map(canonicalize_name, listed)}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needed = [
        *project["dependencies"],
        *extras["atari"],
        *extras["sb3"],
        "mujoco",
        "pettingzoo",
        "pygame-ce",
        "rsl-rl-lib",
        *TOOLS,
    ]
    shutil.rmtree(WHEELS, ignore_errors=True)
    # Level by level, so that what only a package on that machine depends on stays out too.
    while lacking := {name_of(text): text for text in needed if name_of(text) not in seen}:
        seen |= lacking.keys()
        wheels = download(list(lacking.values()), arguments.python)
        needed = [text for wheel in wheels for text in requirements_of(wheel, arguments.python)]
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS} holds {size / 2**20:.0f} MiB.")


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def download(requirements: list[str], python: str) -> set[Path]:
    before = set(WHEELS.glob("*.whl"))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(OLDEST_GLIBC, NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version", python, *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    subprocess.run([*command, "-c", ROOT / "constraints.txt", "--dest", WHEELS, *requirements], check=True)
    return set(WHEELS.glob("*.whl")) - before


def requirements_of(wheel: Path, python: str) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        listed = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    there = {"python_version": ".".join(python.split(".")[:2]), "extra": ""}
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, listed)
        if requirement.marker is None or requirement.marker.evaluate(there)
    ]


if __name__ == "__main__":
    main()
