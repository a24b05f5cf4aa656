"""Rollcast: distributed reinforcement learning that ends in the same weights on any number of servers.

Names are imported on first use, so that commands and env servers do not pay for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rollcast import algorithms as algorithms  # which enters them under their short names

if TYPE_CHECKING:
    from rollcast import sb3 as sb3
    from rollcast.agent import Agent as Agent
    from rollcast.agent import load as load
    from rollcast.agent import make_env as make_env
    from rollcast.algorithms.bc.algorithm import BC as BC
    from rollcast.algorithms.crossq.algorithm import CrossQ as CrossQ
    from rollcast.algorithms.distil.algorithm import Distil as Distil
    from rollcast.algorithms.dqn.algorithm import DQN as DQN
    from rollcast.algorithms.iql.algorithm import IQL as IQL
    from rollcast.algorithms.oac.algorithm import OAC as OAC
    from rollcast.algorithms.off_policy.algorithm import OffPolicy as OffPolicy
    from rollcast.algorithms.offline import Offline as Offline
    from rollcast.algorithms.ppo.algorithm import PPO as PPO
    from rollcast.algorithms.sac.algorithm import SAC as SAC
    from rollcast.collectors.env_pool import EnvPool as EnvPool
    from rollcast.collectors.paths import MdpPathCollector as MdpPathCollector
    from rollcast.collectors.paths import PathCollector as PathCollector
    from rollcast.collectors.paths import rollout as rollout
    from rollcast.collectors.remote_paths import RemoteMdpPathCollector as RemoteMdpPathCollector
    from rollcast.collectors.remote_paths import RemotePathCollector as RemotePathCollector
    from rollcast.collectors.torch_envs import make_vec_envs as make_vec_envs
    from rollcast.collectors.vector_env import VectorEnv as VectorEnv
    from rollcast.configuration import config as config
    from rollcast.importing.models import import_model as import_model
    from rollcast.results.diagnosis import diagnose as diagnose
    from rollcast.results.evaluation import evaluate as evaluate
    from rollcast.results.plots import plot as plot
    from rollcast.results.recording import record as record
    from rollcast.steering.callbacks import Update as Update
    from rollcast.training import Run as Run
    from rollcast.training import fork as fork
    from rollcast.training import train as train
    from rollcast_config.algorithms import AlgorithmSettings as AlgorithmSettings
    from rollcast_config.algorithms import Linear as Linear
    from rollcast_config.algorithms import OfflineSettings as OfflineSettings
    from rollcast_config.algorithms import OffPolicySettings as OffPolicySettings
    from rollcast_learner.algorithms.base import Algorithm as Algorithm
    from rollcast_learner.algorithms.base import compiled as compiled
    from rollcast_learner.algorithms.optimiser import Optimiser as Optimiser
    from rollcast_learner.data.batch import Batch as Batch
    from rollcast_learner.data.horizon import Horizon as Horizon
    from rollcast_learner.data.replay import ReplayBuffer as ReplayBuffer
    from rollcast_learner.data.returns import gae as gae
    from rollcast_learner.data.samplers import Sampler as Sampler
    from rollcast_policy.networks.normaliser import RunningMoments as RunningMoments
    from rollcast_policy.policy import Actor as Actor
    from rollcast_policy.policy import Decision as Decision
    from rollcast_policy.policy import Policy as Policy
    from rollcast_proto.config import Config as Config
    from rollcast_proto.errors import RollcastError as RollcastError
    from rollcast_proto.errors import UsageError as UsageError
    from rollcast_proto.spaces import EnvSpec as EnvSpec

_EXPORTS = {
    "rollcast.agent": ("Agent", "load", "make_env"),
    "rollcast.algorithms.bc.algorithm": ("BC",),
    "rollcast.algorithms.crossq.algorithm": ("CrossQ",),
    "rollcast.algorithms.distil.algorithm": ("Distil",),
    "rollcast.algorithms.dqn.algorithm": ("DQN",),
    "rollcast.algorithms.iql.algorithm": ("IQL",),
    "rollcast.algorithms.oac.algorithm": ("OAC",),
    "rollcast.algorithms.off_policy.algorithm": ("OffPolicy",),
    "rollcast.algorithms.offline": ("Offline",),
    "rollcast.algorithms.ppo.algorithm": ("PPO",),
    "rollcast.algorithms.sac.algorithm": ("SAC",),
    "rollcast.collectors.env_pool": ("EnvPool",),
    "rollcast.collectors.paths": ("MdpPathCollector", "PathCollector", "rollout"),
    "rollcast.collectors.remote_paths": ("RemoteMdpPathCollector", "RemotePathCollector"),
    "rollcast.collectors.torch_envs": ("make_vec_envs",),
    "rollcast.collectors.vector_env": ("VectorEnv",),
    "rollcast.configuration": ("config",),
    "rollcast.importing.models": ("import_model",),
    "rollcast.results.diagnosis": ("diagnose",),
    "rollcast.results.evaluation": ("evaluate",),
    "rollcast.results.plots": ("plot",),
    "rollcast.results.recording": ("record",),
    "rollcast.steering.callbacks": ("Update",),
    "rollcast.training": ("Run", "fork", "train"),
    "rollcast_config.algorithms": ("AlgorithmSettings", "Linear", "OfflineSettings", "OffPolicySettings"),
    "rollcast_learner.algorithms.base": ("Algorithm", "compiled"),
    "rollcast_learner.algorithms.optimiser": ("Optimiser",),
    "rollcast_learner.data.batch": ("Batch",),
    "rollcast_learner.data.horizon": ("Horizon",),
    "rollcast_learner.data.replay": ("ReplayBuffer",),
    "rollcast_learner.data.returns": ("gae",),
    "rollcast_learner.data.samplers": ("Sampler",),
    "rollcast_policy.networks.normaliser": ("RunningMoments",),
    "rollcast_policy.policy": ("Actor", "Decision", "Policy"),
    "rollcast_proto.config": ("Config",),
    "rollcast_proto.errors": ("RollcastError", "UsageError"),
    "rollcast_proto.spaces": ("EnvSpec",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("rollcast.sb3")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("rollcast")
    if name not in _HOMES:
        raise AttributeError(f"module 'rollcast' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
