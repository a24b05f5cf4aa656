"""A table with a row for each step, read as spaces and steps."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_learner.datasets import cells
from rollcast_learner.datasets.arrays import EXTRA, INFO, Arrays, DataError, within_bounds
from rollcast_learner.datasets.spaces import FEW_VALUES, action_box
from rollcast_learner.datasets.steps import PROBABILITY, Reader, Steps
from rollcast_learner.datasets.table_files import listed, open_table, plain_name
from rollcast_learner.datasets.table_rows import TableRows, are_consecutive, choices_of
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import Array, EnvSpec, Part

_KINDS = "vector", "choice", "bits"
_USUAL_NAMES = {
    "episode": "episode|batch|run|session|trial",
    "time": "time|date|step|^t$",
    "terminated": "termin|done",
    "reward": "reward|profit|cost",
    "actions": "action|set_?point|_sp|command",
}
_cache: dict[Any, TableRows] = {}
"""A cache of the last table, since a run asks first for its spaces and then for its steps."""


class Table(Reader):
    def __init__(self, paths: Sequence[Path], columns: ColumnsConfig, info_keys: Sequence[str]) -> None:
        self.unread = {}
        self._columns = columns
        reward = columns.reward and columns.reward.removeprefix("-")
        single = {"rewards": reward, "terminated": columns.terminated, PROBABILITY: columns.probability}
        self._roles = {
            "observations": columns.observations,
            "actions": columns.actions,
            "infos": [*info_keys],
        }
        self._roles |= {role: [name] if name else [] for role, name in single.items()}
        names = [*(name for own in self._roles.values() for name in own), columns.episode, columns.time]
        self._files = [open_table(path, [name for name in names if name], columns.sheet) for path in paths]
        if not (columns.observations and columns.actions):
            raise DataError(self._suggested_config())
        self._require_distinct()
        self._key = [(path, path.stat().st_mtime_ns) for path in paths], columns, list(info_keys)

    def spec(self, columns: ColumnsConfig, env: EnvConfig, earlier: EnvSpec | None) -> EnvSpec:
        observation = earlier.observation if earlier else parts_of(self._space("observations"), "observation")
        keeps_action = earlier and not columns.bounds
        action = earlier.action if earlier and keeps_action else parts_of(self._space("actions"), "action")
        return EnvSpec(family="other", observation=observation, action=action)

    def widened(self, spec: EnvSpec) -> EnvSpec:
        if not self._rows().loses_digits:
            return spec
        parts = [own.changed(wide=True) if own.kind == "vector" else own for own in spec.observation]
        return spec.changed(observation=parts)

    def pieces(self, spec: EnvSpec) -> Iterator[Arrays]:
        raise DataError("a table cannot hold sets, graphs or text. Use an .npz file or a Minari dataset.")

    def require_declared(self, spec: EnvSpec, columns: ColumnsConfig) -> None:
        for part, places in self._layout("actions", spec.action):
            for element, place in enumerate(places if not part.discrete else ()):
                own = np.array(part.bounds(), np.float32)[:, element].tolist()
                said = self._bounds(name := columns.actions[place])
                if said and np.array(said, np.float32).tolist() != own:
                    raise DataError(f"columns.bounds.{name} is {said}, but the env has {own}. Unset it.")

    def steps(self, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
        rows = self._rows(wide=any(part.wide for part in spec.observation))
        _cache.clear()
        observed: dict[str | int, Array] = {}
        for place, (part, places) in enumerate(self._layout("observations", spec.observation)):
            values = self._values(rows, "observations", part, places).astype(part.wire_dtype, copy=False)
            observed[place] = values.reshape(len(values), *part.wire_shape)
        by_kind = sorted(self._layout("actions", spec.action), key=lambda pair: pair[0].discrete)
        actions = [self._values(rows, "actions", *pair) for pair in by_kind]
        columns = {"actions": actions[0] if len(actions) == 1 else np.concatenate(actions, 1)}
        if reward := self._columns.reward:
            columns["rewards"] = rewards = rows.values["rewards"][:, 0]
            rewards *= -1 if reward.startswith("-") else 1
            rewards += 0  # which turns -0.0 into 0.0
        columns |= {INFO + key: rows.values["infos"][:, place].copy() for place, key in enumerate(info_keys)}
        for name, column in zip(self._roles[PROBABILITY], rows.values[PROBABILITY].T, strict=True):
            fits = (column > 0) & ((column <= 1) | bool(spec.continuous))
            _require(rows, name, column, fits, "which is not a probability. Give numbers above 0 and up to 1")
            columns[EXTRA + PROBABILITY] = column
        for name, column in zip(self._roles["terminated"], rows.values["terminated"].T, strict=True):
            _require(rows, name, column, (column == 0) | (column == 1), "which is neither true nor false")
        columns["terminated"] = np.asarray(rows.values["terminated"].any(1))
        return Steps(observed, columns, rows.ends, unclear_order=self._order_error(), partial=rows.partial)

    def _rows(self, wide: bool = False) -> TableRows:
        if (key := repr((self._key, wide))) not in _cache:
            _cache.clear()
            _cache[key] = TableRows(self._files, self._columns, self._roles, wide)
        return _cache[key]

    def _require_distinct(self) -> None:
        columns = self._columns
        seen, chosen = ([plain_name(name) for name in own] for own in (columns.observations, columns.actions))
        for name in (*seen, *chosen):
            if [*seen, *chosen, *map(plain_name, self._roles["rewards"])].count(name) > 1:
                raise DataError(
                    f"`columns` names {name} twice. A row's observations must be what was known before its "
                    "action and its reward. To show the policy an earlier value, add a shifted column."
                )
        for key, allowed in (("bounds", chosen), ("choices", [*seen, *chosen])):
            for name in getattr(columns, key):
                if plain_name(name) not in allowed or (self._bounds(name) and choices_of(columns, name)):
                    raise DataError(
                        f"columns.{key} has {name}, but only an action has bounds, and only an action or an "
                        "observation with no bounds has choices. Remove it."
                    )

    def _bounds(self, name: str) -> list[float] | None:
        for key, sides in self._columns.bounds.items():
            if plain_name(key) == plain_name(name):
                if not (cells.are_numbers(sides) and sides[0] <= sides[1]):
                    raise DataError(f"columns.bounds.{key} is {sides}, but it must be [low, high].")
                return sides
        return None

    def _space(self, role: str) -> Any:
        """A Box or a MultiDiscrete in the columns' order, or a Dict if the columns are of both kinds."""
        names = self._roles[role]
        leaves: list[Any] = []
        for place, name in enumerate(names):
            if options := choices_of(self._columns, name):
                leaves.append(
                    spaces.Discrete(len(options), start=options[0] if are_consecutive(options) else 0)
                )
            elif role == "observations":
                leaves.append(spaces.Box(-np.inf, np.inf, ()))
            else:
                sides = self._bounds(name) or _range_of(name, self._rows().values[role][:, place])
                leaves.append(action_box(name, *(np.asarray(side, float) for side in sides)))
        if all(isinstance(leaf, spaces.Box) for leaf in leaves):
            return spaces.Box(np.array([own.low for own in leaves]), np.array([own.high for own in leaves]))
        if len(leaves) == 1:
            return leaves[0]
        if all(isinstance(leaf, spaces.Discrete) for leaf in leaves):
            return spaces.MultiDiscrete([leaf.n for leaf in leaves], start=[leaf.start for leaf in leaves])
        return spaces.Dict(dict(zip(names, leaves, strict=True)))

    def _layout(self, role: str, parts: Sequence[Part]) -> list[tuple[Part, list[int]]]:
        """Each part with the indices of its columns. A Dict's key takes the columns that begin with it."""
        names = [plain_name(name) for name in self._roles[role]]
        owners = [part for part in parts for _ in range(part.size)][: len(names)]
        if len(parts) > 1 and any("dict" in part.nesting for part in parts):
            longest_first = sorted(parts, key=lambda part: -len(part.name))
            matches = (
                [part for part in longest_first if name.startswith(plain_name(part.name))] for name in names
            )
            owners = [found[0] for found in matches if found]
        layout = [(part, [place for place, owner in enumerate(owners) if owner is part]) for part in parts]
        fits = all(len(places) == part.size and part.kind in _KINDS for part, places in layout)
        if not fits or len(owners) != len(names):
            raise DataError(
                f"columns.{role} is {listed(self._roles[role])}, but the run's {role} are "
                f"({', '.join(map(str, parts))}). List a column for each element, in order. For a Dict, "
                "begin each column's name with its key."
            )
        return layout

    def _values(self, rows: TableRows, role: str, part: Part, places: list[int]) -> Array:
        """One part's values [N, size], which for a discrete part are indices."""
        whole = rows.values[role]
        values = whole if len(places) == whole.shape[1] else whole[:, places]
        for element, column in enumerate(values.T):
            name = self._roles[role][places[element]]
            options = choices_of(self._columns, name)
            if options and cells.are_numbers(options) and (are_consecutive(options) or not part.discrete):
                column[:] = np.take(options, column.astype(int))
            elif options and part.discrete:
                if len(options) != part.sizes[element]:
                    raise DataError(
                        f"columns.choices.{name} has {len(options)} values, but the run has {part}."
                    )
                continue
            if part.discrete:
                indices = column - part.starts[element]
                fits = (indices >= 0) & (indices < part.sizes[element]) & (indices % 1 == 0)
                _require(rows, name, column, fits, f"which is not in ({part}). Set columns.choices.{name}")
                column[:] = indices
            elif role == "actions":
                low, high = (np.float32(side[element]) for side in part.bounds())
                fits = within_bounds(column, low, high)
                why = f"which is outside {low:g} to {high:g}. Correct it, or widen columns.bounds.{name}"
                _require(rows, name, column, fits, why)
        return values

    def _order_error(self) -> str | None:
        """An error text if `columns.time` is unset, and an unused column of times is out of order."""
        used = {plain_name(name) for names in self._roles.values() for name in names}
        used.add(plain_name(self._columns.episode))
        for name in self._files[0].header if not self._columns.time else ():
            if plain_name(name) not in used and re.search(_USUAL_NAMES["time"], plain_name(name)):
                timed = self._columns.model_copy(update={"time": name.strip(), "gaps": "join"})
                try:
                    by_time = TableRows(self._files, timed, self._roles, False)
                except DataError:
                    continue
                if not by_time.was_in_order:
                    return f"its rows are not in the order of {name!r}. Set columns.time, or sort the rows."
        return None

    def _suggested_config(self) -> str:
        names = [name.strip() for name in self._files[0].header if name.strip()]
        guesses, left = {}, list(names)
        for role, pattern in _USUAL_NAMES.items():
            found = [name for name in left if re.search(pattern, plain_name(name))]
            guesses[role] = found if role == "actions" else found[:1]
            left = [name for name in left if name not in guesses[role]]
        guesses["reward"] = ["-" * ("cost" in name.lower()) + name for name in guesses["reward"]]
        config: dict[str, Any] = {"observations": left, "actions": guesses.pop("actions")}
        config |= {role: found[0] for role, found in guesses.items() if found}
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in config.items()]
        return (
            f"a table needs columns.observations and columns.actions. Its columns are {listed(names)}. "
            "Here is a guess from their names. Correct it, save it as columns.toml, and add "
            "--config columns.toml.\n\n[columns]\n" + "\n".join(lines)
        )


def _range_of(name: str, column: Array) -> list[float]:
    if not (column % 1).any() or len(np.unique(column[:100_000])) <= min(FEW_VALUES, len(column) / 10):
        low, high = (f"{side:g}" for side in (column.min(), column.max()))
        raise DataError(
            f"{name} holds whole numbers or only a few values, from {low} to {high}, so it may be continuous "
            f"or discrete. Set columns.bounds.{name}=[{low},{high}], or list them in columns.choices.{name}."
        )
    return [column.min(), column.max()]


def _require(rows: TableRows, name: str, column: Array, fits: Array, why: str) -> None:
    if not fits.all():
        row = int(fits.argmin())
        raise DataError(f"{rows.where(row)} has {column[row]:g} under {name}, {why}.")
