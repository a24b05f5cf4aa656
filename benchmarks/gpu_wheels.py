"""Download into wheels/ all that `make gpu-check` needs but torch, for a machine with no network.

python -m benchmarks.gpu_wheels [PYTHON_VERSION]
"""

import platform
import shutil
import subprocess
import sys
import tomllib

from benchmarks.runs import ROOT

TOOLS = ["editables", "hatchling", "hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist"]
FOR_SB3 = ["matplotlib", "pandas"]
OLDEST_GLIBC, NEWEST_GLIBC = 17, 31


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needed = [name for name in project["dependencies"] if not name.startswith("torch>")]
    needed += [*extras["atari"], *extras["mujoco"], "pettingzoo", "pygame-ce", *TOOLS, *FOR_SB3]
    version = sys.argv[1] if len(sys.argv) > 1 else platform.python_version()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(OLDEST_GLIBC, NEWEST_GLIBC + 1))]
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--only-binary=:all:",
        "--dest",
        ROOT / "wheels",
    ]
    download += ["--python-version", version, *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    download += ["-c", ROOT / "constraints.txt"]
    shutil.rmtree(ROOT / "wheels", ignore_errors=True)
    subprocess.run([*download, *needed], check=True)
    subprocess.run([*download, "--no-deps", *extras["sb3"]], check=True)  # it would bring a torch


if __name__ == "__main__":
    main()
