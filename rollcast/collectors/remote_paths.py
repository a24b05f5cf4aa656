"""`RemotePathCollector`: a `PathCollector` in a child process, which collects while the caller trains."""

import random
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np
import torch

from rollcast.collectors.paths import Path, PathCollector
from rollcast_env_server.factory.build import build_env
from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import RollcastError
from rollcast_runtime.processes import Child, to_parent


class RemotePathCollector:
    """A `PathCollector` in a child process, which collects while you train. The original used Ray.

    Calls run in the order in which you make them, and all but `async_collect_new_paths` block. The methods
    for epochs, diagnostics and snapshots, and the last three arguments, are those of `PathCollector`.

    Args:
        env_id: The env's name, as for `rollcast train`.
        seed: The seed of the env, and of Python's, NumPy's and torch's generators in the child.
        policy_producer: A function that makes the policy. With `deterministic=True`, it must return a policy
            that holds the weights in its `stochastic_policy`.
    """

    def __init__(
        self,
        env_id: str,
        seed: int,
        policy_producer: Callable[..., Any],
        max_num_epoch_paths_saved: int | None = None,
        render: bool = False,
        render_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._process = Child("path collector", _serve)
        self._calls = ThreadPoolExecutor(1, "remote-paths")
        self.close = weakref.finalize(self, _stop, self._process, self._calls)
        """Call it to end the child process. Leaving a `with` block does so too."""
        try:
            self._call(
                "start", env_id, seed, policy_producer, max_num_epoch_paths_saved, render, render_kwargs
            ).result()
        except BaseException:
            self.close()
            raise

    def async_collect_new_paths(
        self,
        max_path_length: int,
        num_steps: int,
        discard_incomplete_paths: bool,
        deterministic_pol: bool,
        pol_state_dict: Mapping[str, Any],
    ) -> Future[list[Path]]:
        """Start `PathCollector.collect_new_paths` with the first three arguments, and return a future.

        Args:
            deterministic_pol: Collect with the deterministic policy.
            pol_state_dict: The policy's weights. They are copied at once, so training may keep changing them.
        """
        return self._call(
            "collect", max_path_length, num_steps, discard_incomplete_paths, deterministic_pol, pol_state_dict
        )

    def get_epoch_paths(self) -> deque[Path]:
        return deque(self._call("get_epoch_paths").result())

    def end_epoch(self, epoch: int) -> None:
        self._call("end_epoch", epoch).result()

    def get_diagnostics(self) -> dict[str, float]:
        return dict(self._call("get_diagnostics").result())

    def get_snapshot(self) -> dict[str, Any]:
        return dict(self._call("get_snapshot").result())

    def restore_from_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        self._call("restore_from_snapshot", snapshot).result()

    def get_global_pkg_rng_state(self) -> dict[str, Any]:
        """Return the states of Python's, NumPy's and torch's global generators in the child."""
        return dict(self._call("get_random").result())

    def set_global_pkg_rng_state(self, state: Mapping[str, Any]) -> None:
        """Restore a `state` that `get_global_pkg_rng_state` returned."""
        self._call("set_random", state).result()

    def __enter__(self) -> "RemotePathCollector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._calls.submit(_exchange, self._process, cloudpickle.dumps((method, arguments)))


RemoteMdpPathCollector = RemotePathCollector
"""Optimistic Actor-Critic's name for `RemotePathCollector`."""


def _exchange(process: Child, request: bytes) -> Any:
    try:
        process.connection.send_bytes(request)
        failure, value = cloudpickle.loads(process.connection.recv_bytes())
    except (OSError, EOFError):
        raise RollcastError(f"the collector's process has ended, with status {process.poll(5.0)}.") from None
    if failure:
        raise RollcastError(f"the remote collector raised:\n{value}")
    return value


def _stop(process: Child, calls: ThreadPoolExecutor) -> None:
    process.kill()
    calls.shutdown(wait=False, cancel_futures=True)


class _SeededCollector(PathCollector):
    def __init__(self, env_id: str, seed: int, policy_producer: Callable[..., Any], *arguments: Any) -> None:
        env = build_env(EnvConfig(id=env_id), None)
        env.reset(seed=seed)
        for seeder in (random.seed, np.random.seed, torch.manual_seed, env.action_space.seed):
            seeder(seed)
        super().__init__(env, *arguments)
        self._produce = policy_producer

    def collect(
        self, length: int, steps: int, discard: bool, deterministic: bool, weights: Any
    ) -> list[Path]:
        policy = self._produce(deterministic=True) if deterministic else self._produce()
        (policy.stochastic_policy if deterministic else policy).load_state_dict(weights)
        return self.collect_new_paths(policy, length, steps, discard)

    def get_random(self) -> dict[str, Any]:
        return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}

    def set_random(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])


def _serve() -> None:
    torch.set_num_threads(1)
    collector = None
    while True:
        request = to_parent().recv_bytes()
        try:
            method, arguments = cloudpickle.loads(request)
            if collector is None:
                collector, value = _SeededCollector(*arguments), None
            else:
                value = getattr(collector, method)(*arguments)
            reply = cloudpickle.dumps((False, value))
        except Exception:
            reply = cloudpickle.dumps((True, traceback.format_exc()))
        to_parent().send_bytes(reply)
