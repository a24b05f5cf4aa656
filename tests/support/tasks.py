"""A small run of each kind, as an env and its `--set` values."""

import pytest

from benchmarks import runs
from tests.support.envs import env

SMALL = ("env.count=8", "env.group_size=2", "rollout.horizon=16", "ppo.epochs=2", "ppo.minibatch=64")
ANY_LENGTH = ("ppo.anneal_lr=false", "ppo.novelty_steps=2000", "ppo.std_speed=1", "sac.lr=1e-3")
"""The defaults that would follow `steps`, for runs that differ only in their length."""
OFF_POLICY = ("policy.hidden=[32,32]", "sac.batch=32", "sac.warmup_steps=200", "sac.updates_per_step=0.05")
IMAGE = (env("Dot"), *SMALL, "env.frame_stack=3", "policy.hidden=[32]", "learner.threads=2")
BITS = f"{runs.ROOT}/examples/bit_flipping.py:BitFlipping"
MEMORY = ("policy.recurrent=lstm", "policy.recurrent_size=16")


def like_sac(algo):
    return f"algo={algo}", *(setting.replace("sac.", f"{algo}.") for setting in OFF_POLICY)


TASKS = {
    "discrete": ("CartPole-v1", *SMALL),
    "continuous": ("Hopper-v5", *SMALL, "policy.noise_hold=20"),
    "own": ("tests.support.mistakes:Cart", *SMALL),
    "image": IMAGE,
    "standard_image": (*IMAGE, "policy.normalize_pixels=true"),
    "recurrent": (env("Recall"), *SMALL, "policy.recurrent=lstm"),
    "vector": ("CartPole-v1", *SMALL, "env.vector=true", "learner.threads=3"),
    "lag": ("CartPole-v1", *SMALL, "rollout.lag=1"),
    "sac": ("Pendulum-v1", *SMALL, *OFF_POLICY, "algo=sac", "sac.buffer=1500"),
    "dqn": (
        env("Recall"),
        *SMALL,
        *like_sac("dqn"),
        "dqn.buffer=1500",
        "dqn.target_every=7",
        "env.frame_stack=2",
    ),
    "crossq": (
        "Pendulum-v1",
        *SMALL,
        *like_sac("crossq"),
        "crossq.priority=0.5",
        "crossq.buffer=1500",
        "crossq.n_step=2",
    ),
    "goals": (BITS, *SMALL, *like_sac("dqn"), "env.kwargs.bits=4", "dqn.priority=0.5", "dqn.buffer=1500"),
    "recurrent_sac": ("Pendulum-v1", *SMALL, *like_sac("sac"), *MEMORY, "sac.sequence=4", "sac.buffer=1500"),
    "items": ("tests.support.items:Everything", *SMALL, "policy.item_width=8", "policy.points_at=graph"),
    "frozen": ("CartPole-v1", *SMALL, "policy.factory=tests.policy.test_pretrained:partly_frozen"),
    "oac": ("Pendulum-v1", *SMALL, *OFF_POLICY, "algo=oac"),
}


def arguments(name, *assignments):
    return [TASKS[name][0], *runs.sets(*TASKS[name][1:], *assignments)]


def mostly_long(cases, quick):
    """`make test` runs one of the cases, and `make test-long` the others."""
    return [case if case == quick else pytest.param(case, marks=pytest.mark.long) for case in cases]
