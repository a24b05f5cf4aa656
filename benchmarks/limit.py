"""A workload's env steps, forward passes and gradients alone, for ever. Twice its speed is the two-core limit.

python -m benchmarks.limit WORKLOAD
"""

import sys
import time

import gymnasium as gym
import torch

from benchmarks.workloads import WORKLOADS, mark_update
from rollcast.run_settings import gather_settings
from rollcast_env_server.build import build_env
from rollcast_env_server.describe import describe
from rollcast_policy.build import build_policy
from rollcast_proto.resolve import resolve
from rollcast_proto.settings import validate
from rollcast_runtime.machine import tune_process


def main() -> None:
    tune_process()
    torch.set_num_threads(1)
    work = WORKLOADS[sys.argv[1]]
    asked = gather_settings(work.env, None, work.settings(0))
    env = build_env(validate(asked).env, validate(asked).atari)
    spec = describe(env, env.reset(seed=0)[1])
    config = resolve(asked, spec, cuda=False, cores=1)
    policy, [part] = build_policy(config, spec, initialise=True), spec.observation
    actions = list(gym.vector.utils.batch_space(env.action_space, work.horizon_steps).sample())
    batch = torch.rand(work.minibatch, *part.stacked_shape(config.env.frame_stack))
    batch = (batch * 255).byte() if work.atari else batch
    quick, rows = policy.quick_forward(), batch[: work.envs]

    def stepping() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    @torch.no_grad()
    def forward_passes() -> None:
        for _ in range(work.horizon):
            quick(rows) if quick else policy([rows], None)

    def gradients() -> None:
        for _ in range(work.epochs * work.horizon_steps // work.minibatch):
            sum(output.sum() for output in policy.unroll([batch], None, None)).backward()

    while True:
        for phase in (stepping, forward_passes, gradients):
            began = time.thread_time()
            phase()
            print(f"{phase.__name__} {time.thread_time() - began:.3f} s", end=", ")
        mark_update()


if __name__ == "__main__":
    main()
