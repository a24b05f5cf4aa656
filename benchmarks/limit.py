"""A workload's env steps, forward passes and gradients alone, for ever. Twice its speed is the two-core limit.

python -m benchmarks.limit WORKLOAD

The networks run as Rollcast runs them, with no sampling, no loss to speak of, no optimiser and no messages.
"""

import sys
import time
from collections.abc import Callable

import gymnasium as gym
import torch

from benchmarks.workloads import WORKLOADS, mark_update
from rollcast.run_settings import gather_settings
from rollcast_config.resolve import resolve
from rollcast_config.settings import validate
from rollcast_env_server.factory.build import build_env
from rollcast_env_server.inspection.report import inspect_env
from rollcast_policy.build import build_policy
from rollcast_policy.compiler.program import Program
from rollcast_runtime.machine import tune_process


def repeated(
    function: Callable[[torch.Tensor], list[torch.Tensor]], batch: torch.Tensor, times: int
) -> Callable[[], None]:
    call = Program(function, [batch], frozen=batch.ndim == 4).bind(
        [batch], [torch.empty(t.shape) for t in function(batch)]
    )
    return lambda: [call() for _ in range(times)]


def main() -> None:
    tune_process()
    torch.set_num_threads(1)
    work = WORKLOADS[sys.argv[1]]
    settings = gather_settings(work.env, None, work.settings(0))
    spec = inspect_env(validate(settings).env, validate(settings).atari, probe=False).spec
    config = resolve(settings, spec, cuda=False)
    policy, [part] = build_policy(config, spec, initialise=True), spec.observation
    rows = work.minibatch // config.learner.threads
    batch = torch.rand(rows, *part.stacked_shape(config.env.frame_stack))
    batch = (batch * 255).byte() if work.atari else batch
    env = gym.make_vec(work.env, work.envs) if work.vector else build_env(config.env, config.atari)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(work.horizon if work.vector else work.horizon_steps)]

    def stepping() -> None:
        for action in actions:
            ended = env.step(action)[2:4]
            if not work.vector and any(ended):
                env.reset()

    def gradient(outputs: list[torch.Tensor], module: torch.nn.Module) -> list[torch.Tensor]:
        loss = sum(output.sum() for output in outputs)
        return [
            g
            for g in torch.autograd.grad(loss, list(module.parameters()), allow_unused=True)
            if g is not None
        ]

    @torch.no_grad()
    def heads(x: torch.Tensor) -> list[torch.Tensor]:
        return [policy.heads([x], None, None) if work.algo == "ppo" else choose(x).boxes]

    def choose(x: torch.Tensor):
        return policy.for_critics(policy.heads_for([x], None)().mean)

    def ppo(x: torch.Tensor) -> list[torch.Tensor]:
        return gradient(policy.evaluate([x], None, None), policy)

    def sac(x: torch.Tensor) -> list[torch.Tensor]:
        with torch.no_grad():
            chosen = choose(x + 1)
            targets = policy.critics([x + 1], chosen)
        critics = gradient(policy.critics([x], chosen), policy.critics)
        return [*targets, *critics, *gradient(policy.critics([x], choose(x)), policy.actor)]

    trained = work.horizon_steps * (work.epochs if work.algo == "ppo" else work.minibatch)
    phases = {
        "stepping": stepping,
        "forward passes": repeated(heads, batch[: work.envs], work.horizon),
        "gradients": repeated(ppo if work.algo == "ppo" else sac, batch, trained // rows),
    }
    while True:
        for name, phase in phases.items():
            began = time.thread_time()
            phase()
            print(f"{name} {time.thread_time() - began:.3f} s", end=", ")
        mark_update()


if __name__ == "__main__":
    main()
