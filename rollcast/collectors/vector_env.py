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

from rollcast.collectors.server_pool import ServerPool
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
    """A Gymnasium vector env whose envs step in parallel on env servers. It uses no event loop.

    It behaves like `gymnasium.vector.SyncVectorEnv`, including seeding, the three autoreset modes and
    `reset_mask`, with these limits:

    - Nothing is pickled over a socket. Numbers, text, dates, arrays, containers and spaces arrive intact, and
      any other object arrives as its `repr`.
    - Each info key should keep one type, because its first value on each server sets the dtype.
    - An env's exception is raised with its traceback. The caller owns the seeds, so nothing is replayed.
      If a server is lost, or a step exceeds `env.step_timeout` times the server's number of envs, the call
      raises, and you must make a new vector env.

    Args:
        env: The env's name, as for `rollcast train`. Without `bind`, it may be any function that makes one.
        num_envs: The number of envs.
        servers: The number of env servers. The default is one per core, or 1 with `bind`.
        autoreset_mode: Gymnasium's autoreset mode.
        bind: `HOST:PORT`. Start no servers, and wait for `rollcast env-server --learner HOST:PORT` to join.
        key: A key file from `rollcast keygen`, for servers that join through `bind`.
        insecure: Let other hosts join without a key.
        config: Settings with an `env` table. An `atari` table, even an empty one, adds Atari preprocessing.
        join_timeout: The seconds to wait for the servers to join.
        **kwargs: Arguments for each env, such as `render_mode`.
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
        self._servers = ServerPool(hosts, factory, address, security, join_timeout, asked.env.step_timeout)
        first, *others = self._servers.descriptions
        if any(other["spaces"] != first["spaces"] for other in others):
            self._servers.close()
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
        """The process ids of the servers that this vector env started."""
        return self._servers.pids

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs, or those in `options["reset_mask"]`. With one `seed`, env i gets `seed + i`."""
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
        """Step every env with its row of `actions`, and return Gymnasium's five batched results."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Send the `actions`, and return without waiting."""
        cuts = (partial(_cut, share, self.num_envs) for share in self._shares)
        self._servers.send("step", [(map_leaves(cut, self.single_action_space, actions),) for cut in cuts])

    def step_wait(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Wait for the results of `step_async`."""
        observations, *columns, infos = zip(*self._servers.receive(), strict=True)
        rewards, terminated, truncated = map(np.concatenate, columns)
        joined = _join(self.single_observation_space, observations)
        return joined, rewards, terminated, truncated, self._join_infos(infos)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each env's attribute `name`. If it is a method, call it with `args` and `kwargs`."""
        return tuple(self.ask("call", range(self.num_envs), name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's attribute `name`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set the attribute `name` of every env. A list or tuple of `values` gives each env its own."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for {self.num_envs} envs.")
        self._servers.send("set_attr", [([*range(s.stop - s.start)], name, values[s]) for s in self._shares])
        self._servers.receive()

    def render(self) -> tuple[Any, ...]:
        """Return each env's rendered frame."""
        return self.call("render")

    def ask(self, method: str, envs: Sequence[int], *arguments: Any) -> list[Any]:
        """Call a per-env `method` of the wire protocol on `envs`, and return the results in that order."""
        chosen = [[env for env in envs if share.start <= env < share.stop] for share in self._shares]
        rows = [[env - share.start for env in mine] for share, mine in zip(self._shares, chosen, strict=True)]
        self._servers.send(method, [(mine, *arguments) if mine else None for mine in rows])
        results = [result for results in self._servers.receive() for result in results]
        by_env = dict(zip((env for mine in chosen for env in mine), results, strict=True))
        return [by_env[env] for env in envs]

    def close_extras(self, **kwargs: Any) -> None:
        if servers := getattr(self, "_servers", None):
            servers.close()

    def __enter__(self) -> "VectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        """`options` has an entry for each server."""
        self._servers.send(
            "reset", [(seeds[share], own) for share, own in zip(self._shares, options, strict=True)]
        )
        observations, infos = zip(*self._servers.receive(), strict=True)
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
    """A vector env whose infos map each env's index to that env's own info dictionary."""

    _separate_infos = True

    def reset_each(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
        """Reset every env with its own seed and its own options."""
        plain = [None if seed is None else int(seed) for seed in seeds]
        return self._reset(plain, [list(options[share]) for share in self._shares])


def step_infos(infos: Any, terminated: Any, truncated: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Split each env's same-step autoreset info into Stable-Baselines3's step info and reset info."""
    pairs = []
    for env, (terminal, cut) in enumerate(zip(terminated.tolist(), truncated.tolist(), strict=True)):
        info, reset_info = infos[env], None
        if terminal or cut:
            reset_info, info = info, info.pop("final_info", {})
            info["terminal_observation"] = reset_info.pop("final_obs")
        info["TimeLimit.truncated"] = cut and not terminal
        pairs.append((info, reset_info))
    return pairs
