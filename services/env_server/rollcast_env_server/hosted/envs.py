"""Answers the remote calls of `rollcast.VectorEnv`, with which a user's own loop steps envs."""

import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rollcast_env_server.factory.build import Env, build_env, layers
from rollcast_env_server.factory.coroutines import awaited, is_async
from rollcast_env_server.hosted.overlap import reset_concurrently, step_concurrently
from rollcast_env_server.hosted.values import ColumnEnvs, SeparateInfoEnvs, from_wire, to_wire
from rollcast_env_server.metrics import ServerMetrics
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Call, Host, Result
from rollcast_proto.secrets import learn_secrets, scrubbed
from rollcast_runtime.fibers import Fibers


class HostedEnvs:
    """One server's share of a vector env. Gymnasium's own `SyncVectorEnv` gives it its semantics."""

    def __init__(self, metrics: ServerMetrics) -> None:
        self._metrics = metrics
        self._envs: Any = None
        self._fibers: Fibers | None = None  # for async envs

    def start(self, host: Host, factory: Callable[..., Env] | None) -> Result:
        def start() -> dict[str, Any]:
            config = host.env.model_copy(update={"kwargs": host.env.kwargs | from_wire(host.kwargs)})
            learn_secrets([config.kwargs, config.wrappers])
            makers = [lambda: build_env(config, host.atari, factory)] * host.count
            kind = SeparateInfoEnvs if host.separate_infos else ColumnEnvs
            self._envs = envs = kind(makers, copy=False, autoreset_mode=host.autoreset)
            self._fibers = Fibers(config.concurrency) if is_async(layers(envs.envs[0])) else None
            return {
                "spaces": (envs.single_observation_space, envs.single_action_space),
                "metadata": envs.envs[0].metadata,
                "render_mode": envs.render_mode,
            }

        return _result(0, start)

    def call(self, call: Call) -> Result:
        return _result(call.number, lambda: getattr(self, f"_{call.method}")(*from_wire(call.arguments)))

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()

    def _reset(self, seeds: list[int | None], options: Any) -> Any:
        if isinstance(options, dict) and "reset_mask" in options and not options["reset_mask"].any():
            infos: Any = ({},) * len(seeds) if isinstance(self._envs, SeparateInfoEnvs) else {}
            return self._envs._observations, infos
        if self._fibers is None:
            return self._envs.reset(seed=seeds, options=options)
        return reset_concurrently(self._envs, self._fibers, seeds, options)

    def _step(self, actions: Any) -> Any:
        self._metrics.steps.inc(self._envs.num_envs)
        if self._fibers is None:
            return self._envs.step(actions)
        return step_concurrently(self._envs, self._fibers, actions)

    def _get_attr(self, rows: list[int], name: str) -> Any:
        return [self._envs.envs[row].get_wrapper_attr(name) for row in rows]

    def _call(self, rows: list[int], name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return [
            awaited(value(*arguments, **keywords)) if callable(value) else value
            for value in self._get_attr(rows, name)
        ]

    def _set_attr(self, rows: list[int], name: str, values: list[Any]) -> Any:
        return [self._envs.envs[row].set_wrapper_attr(name, values[row]) for row in rows]

    def _has_attr(self, rows: list[int], name: str) -> Any:
        return [self._envs.envs[row].has_wrapper_attr(name) for row in rows]

    def _wrappers(self, rows: list[int]) -> Any:
        def names(env: Env) -> list[str]:
            own = [f"{kind.__module__}.{kind.__qualname__}" for kind in type(env).__mro__]
            return own + names(env.env) if isinstance(env, gym.Wrapper) else []

        return [names(self._envs.envs[row]) for row in rows]


def _result(number: int, work: Callable[[], Any]) -> Result:
    try:
        return Result(number=number, value=to_wire(work()))
    except UsageError as error:
        return Result(number=number, error=str(error), kind=UsageError.__name__)
    except (Exception, SystemExit) as error:
        return Result(number=number, error=scrubbed(traceback.format_exc()), kind=type(error).__name__)
