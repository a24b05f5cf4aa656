"""SBX, the JAX port of Stable-Baselines3, on a workload, for ever. Its default networks are the workloads'."""

import sys

import sbx

from benchmarks.peers.sb3 import Marks, build
from benchmarks.workloads import WORKLOADS

if __name__ == "__main__":
    build(WORKLOADS[sys.argv[1]], "dummy", library=sbx).learn(10**9, Marks())
