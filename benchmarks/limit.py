"""The two-core limit of a workload: both cores busy with env steps, forward passes and gradients alone.

python -m benchmarks.limit WORKLOAD
"""

import statistics
import sys
import time

import gymnasium as gym
import torch

from benchmarks.speed import settings
from benchmarks.workloads import HORIZON, WORKLOADS
from rollcast.run_settings import gather_settings
from rollcast_env_server.build import build_env
from rollcast_env_server.describe import describe
from rollcast_policy.build import build_policy
from rollcast_proto.resolve import resolve
from rollcast_proto.settings import validate
from rollcast_runtime.machine import tune_process


def seconds(work, repeats: int) -> float:
    marks = [time.perf_counter()]
    for _ in range(repeats):
        work()
        marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in zip(marks, marks[1:], strict=False))  # noqa: RUF007


def main() -> None:
    tune_process()
    torch.set_num_threads(1)
    work = WORKLOADS[sys.argv[1]]
    asked = gather_settings(work.env, None, settings(work, 0))
    env = build_env(validate(asked).env, validate(asked).atari)
    spec = describe(env, env.reset(seed=0)[1])
    config = resolve(asked, spec, cuda=False, cores=1)
    policy, [part] = build_policy(config, spec, initialise=True), spec.observation
    actions = list(gym.vector.utils.batch_space(env.action_space, HORIZON).sample())
    batch = torch.rand(work.minibatch, *part.stacked_shape(config.env.frame_stack))
    batch = (batch * 255).byte() if work.atari else batch
    quick, rows = policy.quick_forward(), batch[: work.envs]

    def play() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    stepping = work.envs * seconds(play, 16)
    with torch.no_grad():
        acting = HORIZON * seconds(lambda: quick(rows) if quick else policy([rows], None), 64)
    one_gradient = seconds(
        lambda: sum(output.sum() for output in policy.unroll([batch], None, None)).backward(), 8
    )
    training = work.epochs * work.envs * HORIZON / work.minibatch * one_gradient
    print(f"a horizon: stepping {stepping:.3f} s, forward passes {acting:.3f} s, gradients {training:.3f} s")
    print(2 * work.envs * HORIZON / (stepping + acting + training))


if __name__ == "__main__":
    main()
