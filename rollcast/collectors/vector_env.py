"""A Gymnasium vector env whose envs live on env servers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rollcast.collectors.fleet import Fleet
from rollcast_config.settings import check_settings, refuse_facts, validate
from rollcast_env_server.factory.build import Env
from rollcast_env_server.hosted.values import Columns, join_columns, to_wire
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Host
from rollcast_proto.nesting import map_leaves
from rollcast_runtime.address import Address
from rollcast_runtime.keys import Key
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.sockets import Security

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class VectorEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """Behaves as `gymnasium.vector.SyncVectorEnv` does, with its envs shared out among `servers` processes.

    `env` is named as for `rollcast train`, or is a function that makes one. With `bind`, nothing is
    started: the constructor waits for `servers` of `rollcast env-server --learner HOST:PORT` to join.
    `config` may hold the `env` table, and an `atari` table to turn on Atari preprocessing. Other
    keywords, such as `render_mode`, go to each env.
    """

    _separate_infos = False

    def __init__(
        self,
        env: str | Callable[..., Env],
        num_envs: int = 1,
        servers: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        bind: str | None = None,
        key: str | Path | None = None,
        insecure: bool = False,
        config: Mapping[str, Any] | None = None,
        join_timeout: float = 300.0,
        **kwargs: Any,
    ) -> None:
        servers = (1 if bind else usable_cores()) if servers is None else servers
        if min(num_envs, servers) < 1:
            raise UsageError(f"num_envs and servers must be 1 or more, not {num_envs} and {servers}.")
        if bind and not isinstance(env, str):
            raise UsageError(
                "a function cannot be sent to other hosts. Name it, as in `path/to/file.py:factory`."
            )
        settings = check_settings(refuse_facts(dict(config or {})))
        asked = validate(settings)
        if asked.env.frame_stack > 1:
            raise UsageError(
                "VectorEnv stacks no frames: add gymnasium.wrappers:FrameStackObservation to env.wrappers."
            )
        self.num_envs = num_envs
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        edges = np.linspace(0, num_envs, min(servers, num_envs) + 1).astype(int).tolist()
        self._shares = [slice(first, end) for first, end in pairwise(edges)]
        hosts = [
            Host(
                env=asked.env.model_copy(update={"id": env if isinstance(env, str) else ""}),
                kwargs=to_wire(kwargs),
                atari=asked.atari if "atari" in settings else None,
                count=share.stop - share.start,
                autoreset=self.autoreset_mode.value,
                separate_infos=self._separate_infos,
            )
            for share in self._shares
        ]
        security = Security(Key.read(Path(key)) if key else None, insecure)
        address = Address.parse(bind, "bind") if bind else None
        factory = None if isinstance(env, str) else env
        self._fleet = Fleet(hosts, factory, address, security, join_timeout, asked.env.step_timeout)
        first, *others = self._fleet.descriptions
        if any(other["spaces"] != first["spaces"] for other in others):
            self._fleet.close()
            raise UsageError(
                "the env servers' envs have different spaces. Give every host the same env code."
            )
        self.single_observation_space, self.single_action_space = first["spaces"]
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {**first["metadata"], "autoreset_mode": self.autoreset_mode}
        self.render_mode = first["render_mode"]

    @property
    def server_pids(self) -> list[int]:
        """The processes that this vector env started."""
        return self._fleet.pids

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        count = self.num_envs
        if isinstance(seed, int | np.integer):
            seed = range(seed, seed + count)
        seeds = [None] * count if seed is None else [None if one is None else int(one) for one in seed]
        if len(seeds) != count:
            raise ValueError(f"there are {len(seeds)} seeds for {count} envs.")
        mask = (options or {}).get("reset_mask")
        if mask is not None and not (
            getattr(mask, "shape", None) == (count,) and mask.dtype == bool and mask.any()
        ):
            raise ValueError(
                f"reset_mask must be a bool array of shape ({count},) with a true entry, not {mask!r}."
            )
        own = [options if mask is None else {**(options or {}), "reset_mask": mask[s]} for s in self._shares]
        return self._reset(seeds, own)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        cuts = (partial(_cut, share, self.num_envs) for share in self._shares)
        self._fleet.send("step", [(map_leaves(cut, self.single_action_space, actions),) for cut in cuts])

    def step_wait(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, *columns, infos = zip(*self._fleet.receive(), strict=True)
        rewards, terminated, truncated = map(np.concatenate, columns)
        joined = _join(self.single_observation_space, observations)
        return joined, rewards, terminated, truncated, self._join_infos(infos)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute, or the result of calling it."""
        return tuple(self.ask("call", range(self.num_envs), name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple gives each env its own value."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for {self.num_envs} envs.")
        self._fleet.send("set_attr", [([*range(s.stop - s.start)], name, values[s]) for s in self._shares])
        self._fleet.receive()

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def ask(self, method: str, envs: Sequence[int], *arguments: Any) -> list[Any]:
        """Call one of the protocol's per-env methods on some envs, and give their results in that order."""
        chosen = [[env for env in envs if share.start <= env < share.stop] for share in self._shares]
        rows = [[env - share.start for env in mine] for share, mine in zip(self._shares, chosen, strict=True)]
        self._fleet.send(method, [(mine, *arguments) if mine else None for mine in rows])
        results = [result for results in self._fleet.receive() for result in results]
        by_env = dict(zip((env for mine in chosen for env in mine), results, strict=True))
        return [by_env[env] for env in envs]

    def close_extras(self, **kwargs: Any) -> None:
        if fleet := getattr(self, "_fleet", None):
            fleet.close()

    def __enter__(self) -> "VectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        """`options` has an entry for each server."""
        self._fleet.send(
            "reset", [(seeds[share], own) for share, own in zip(self._shares, options, strict=True)]
        )
        observations, infos = zip(*self._fleet.receive(), strict=True)
        return _join(self.single_observation_space, observations), self._join_infos(infos)

    def _join_infos(self, shares: Sequence[dict[Any, Any] | Columns]) -> dict[Any, Any]:
        """A key that a server lacks is filled as Gymnasium fills it, and the first server's dtype stands."""
        if self._separate_infos:
            return dict(enumerate(info for share in shares for info in share))
        plain = [share for share in shares if isinstance(share, list)]
        if len(plain) == len(shares) and all(share[::2] == plain[0][::2] for share in plain):
            return join_columns(plain)
        infos: list[Any] = [join_columns([share]) if isinstance(share, list) else share for share in shares]
        joined: dict[Any, Any] = {}
        for key in dict.fromkeys(key for info in infos for key in info):
            first = next(info[key] for info in infos if key in info)
            if isinstance(first, dict):
                joined[key] = self._join_infos([info.get(key, {}) for info in infos])
                continue
            blank = None if first.dtype == object else 0
            joined[key] = column = np.full((self.num_envs, *first.shape[1:]), blank, first.dtype)
            for share, info in zip(self._shares, infos, strict=True):
                if key in info:
                    column[share] = info[key]
        return joined


def _join(space: spaces.Space[Any], batches: Sequence[Any]) -> Any:
    def join(leaf: spaces.Space[Any], *shares: Any) -> Any:
        return np.concatenate(shares) if isinstance(leaf, _ARRAY_SPACES) else tuple(chain(*shares))

    return map_leaves(join, space, *batches)


def _cut(share: slice, count: int, leaf: spaces.Space[Any], actions: Any) -> Any:
    if len(actions) != count:
        raise ValueError(f"there are {len(actions)} actions for {count} envs.")
    return np.asarray(actions)[share] if isinstance(leaf, _ARRAY_SPACES) else actions[share]


class SeparateInfoVectorEnv(VectorEnv):
    """Its infos map each env's number to that env's own info."""

    _separate_infos = True

    def reset_each(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        """Reset every env with its own seed and its own options."""
        plain = [None if seed is None else int(seed) for seed in seeds]
        return self._reset(plain, [list(options[share]) for share in self._shares])


def step_infos(infos: Any, terminated: Any, truncated: Any) -> list[tuple[dict[Any, Any], Any]]:
    """From separate infos, under same-step autoreset: each env's step info in Stable-Baselines3's form,
    and its reset info."""
    pairs = []
    for env, (terminal, cut) in enumerate(zip(terminated.tolist(), truncated.tolist(), strict=True)):
        info, reset_info = infos[env], None
        if terminal or cut:
            reset_info, info = info, info.pop("final_info", {})
            info["terminal_observation"] = reset_info.pop("final_obs")
        info["TimeLimit.truncated"] = cut and not terminal
        pairs.append((info, reset_info))
    return pairs
