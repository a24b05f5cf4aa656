"""All that needs a GPU, in under ten minutes and with no network: the tests, then the speed, in one report.

python -m benchmarks.gpu_check [--report runs/gpu-check.md] [--workloads robot pong sac cheetah]

With no GPU, the tests run on their stand-in, and the speed is the CPU's.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.speed import cpu_name, module, running
from rollcast_policy.devices import choose_device, describe_device

SECONDS = 560
"""For all the parts. One that is still running then is ended, and the report has what it had printed."""
TESTS_SECONDS = 300


def run_part(command: list[str], seconds: float) -> tuple[str, str]:
    """How it ended, and what it printed."""
    with tempfile.NamedTemporaryFile() as log:
        with running(command, Path(log.name)) as process, contextlib.suppress(subprocess.TimeoutExpired):
            outcome = "ran out of time"
            outcome = "failed" if process.wait(max(0.0, seconds)) else "passed"
        return outcome, Path(log.name).read_text(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--workloads", nargs="*", default=["robot", "pong", "sac", "cheetah"])
    options = parser.parse_args()
    deadline, device = time.monotonic() + SECONDS, choose_device("auto")
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if gpus:
        os.environ["TEST_ON_GPU"] = "1"
    flags = ["--device", device.type, "--rounds", 1]
    workers = min(12, os.cpu_count())  # each holds a CUDA context
    tests = [sys.executable, "-m", "pytest", "tests/cuda", "-q", "-n", str(workers), "--tb=short"]
    parts = {"The CUDA tests, with the same weights through kills": tests}
    for name in options.workloads:
        parts[f"Speed on {name}"] = module(
            sys.executable, "speed", "--workloads", name, "--peers", "sb3-subproc", "--busy", *flags
        )
    if gpus > 1:
        parts[f"{gpus} learners"] = module(sys.executable, "learners", "--learners", gpus, *flags)

    hardware = (
        f"{gpus} × {describe_device(device)}" if gpus else "**No GPU: the stand-in and the CPU ran this.**"
    )
    report, outcomes = f"# GPU check\n\n{hardware}\n\n{cpu_name()}, {os.cpu_count()} cores\n", []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    for title, command in parts.items():
        began = time.monotonic()
        outcome, printed = run_part(command, TESTS_SECONDS if command is tests else deadline - began)
        outcomes.append(outcome)
        print(heading := f"{title}: {outcome}, after {time.monotonic() - began:.0f} s", flush=True)
        report += f"\n## {heading}\n\n```\n{printed.strip()}\n```\n"
        options.report.write_text(report)
    print(f"The report is in {options.report}")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
