"""A table's named columns as arrays, with the rows sorted by episode and time."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rollcast_learner.datasets import cells
from rollcast_learner.datasets.arrays import DataError
from rollcast_learner.datasets.joins import segment_starts
from rollcast_learner.datasets.steps import require_room
from rollcast_learner.datasets.table_files import TableFile, plain_name
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.packing import LARGEST_REWARD
from rollcast_proto.spaces import Array

MOST_STEP_RATIO = 1.5
"""Two rows are one step apart if their times differ by the median difference, within this factor."""
MOST_ROUNDING = 1e-5
"""A column is kept as float32 if the rounding error is less than this share of its range."""

_DAYS = 24.0, 86_400e6
"""The length of a day, in hours and in microseconds."""
_SKIP = 'Fill it in, or set columns.missing="skip" to leave such rows out'


def choices_of(columns: ColumnsConfig, name: str) -> list[Any] | None:
    """A column's `columns.choices`, if it has any. Consecutive integers are sorted."""
    options = next((own for key, own in columns.choices.items() if plain_name(key) == plain_name(name)), None)
    return sorted(options) if options and are_consecutive(options) else options


def are_consecutive(options: Sequence[Any]) -> bool:
    whole = all(type(option) is int for option in options)
    return whole and sorted(options) == list(range(min(options), min(options) + len(options)))


class TableRows:
    """The parsed rows. `values` has an array [N, columns] for each role, with choices as indices."""

    def __init__(
        self, files: Sequence[TableFile], columns: ColumnsConfig, roles: dict[str, list[str]], wide: bool
    ) -> None:
        """If `wide`, the observations are read as float64."""
        self._files, self._columns, self._roles = files, columns, roles
        doubles = {"infos", *["observations"] * wide}
        self.values = {
            role: np.zeros((0, len(names)), np.float64 if role in doubles else np.float32)
            for role, names in roles.items()
        }
        self._numbers = np.zeros(0, np.int32)  # of the rows in their files
        self._file_ends: list[int] = []
        self._rounding = np.zeros(len(roles["observations"]))  # each column's largest float32 error
        self._extremes = np.full((2, len(self._rounding)), np.nan)
        self._order: Array = np.arange(0)
        episodes, times = self._read()
        self.ends, self.partial = self._arrange(episodes, times)
        """Masks [N] of each segment's last row, and of the rows of episodes with missing steps."""

    @property
    def loses_digits(self) -> bool:
        spans = np.ptp(self._extremes, axis=0)
        return bool((self._rounding > MOST_ROUNDING * spans)[spans > 0].any())

    @property
    def was_in_order(self) -> bool:
        return bool((np.diff(self._order) > 0)[~self.ends[:-1]].all())

    def where(self, row: int) -> str:
        """The row number and file of a sorted row, for an error message."""
        place = int(self._order[row]) if len(self._order) else row
        file = self._files[int(np.searchsorted(self._file_ends, place, "right"))]
        return f"row {self._numbers[place]}" + f" of {file.path.name}" * (len(self._files) > 1)

    def _read(self) -> tuple[Array, Array | None]:
        columns, count = self._columns, 0
        numeric = [(role, *own) for role, names in self._roles.items() for own in enumerate(names)]
        keys = [name for name in (columns.episode, columns.time) if name]
        episodes: list[Any] = []
        times: list[Any] = []
        for file in self._files:
            numbers = cells.Numbers(columns.decimal or file.decimal)
            for rows, batch in file.batches([name for *_, name in numeric] + keys):
                if not len(rows := _without_blanks(rows, batch)):
                    continue
                options = [choices_of(columns, name) for *_, name in numeric]
                numbers.infer_mark([own for own, listed in zip(batch, options, strict=False) if not listed])
                self._grow(count := count + len(rows))
                self._numbers[count - len(rows) : count] = rows
                for (role, place, name), own, listed in zip(numeric, batch, options, strict=False):
                    with self._naming(name, own, count - len(rows)):
                        if role == "terminated" and not listed:
                            cells.require_flags(own)
                        read = cells.positions(own, listed, numbers) if listed else numbers(own)
                        cells.require(~(abs(read) > LARGEST_REWARD), "which is infinite. Correct it")
                    self.values[role][count - len(rows) : count, place] = read
                    if role == "observations":
                        self._note_digits(place, read)
                if columns.episode:
                    episodes.append(cells.texts(batch[len(numeric)]))
                if columns.time:
                    with self._naming(columns.time, batch[-1], count - len(rows)):
                        plain = cells.plain_times(batch[-1], numbers)
                    times.append(batch[-1] if plain is None else plain)
            self._file_ends.append(count)
        if not count:
            raise DataError("it has a header, and no rows. Give a row for each step.")
        self._resize(count)
        files = np.repeat(np.arange(len(self._files), dtype=np.int32), np.diff([0, *self._file_ends]))
        named = cells.ranks(episodes) if columns.episode else files
        if columns.episode and not columns.time and len(self._files) > 1:  # each file may count from 0
            named = np.where(named < 0, -1, named + files.astype(np.int64) * count)
        return named, self._joined_times(times) if columns.time else None

    def _note_digits(self, place: int, column: Array) -> None:
        rounding = np.fmax.reduce(abs(column - column.astype(np.float32)), initial=self._rounding[place])
        self._rounding[place] = rounding
        for side, extreme in zip(self._extremes, (np.fmin, np.fmax), strict=True):
            side[place] = extreme.reduce(column, initial=side[place])

    def _joined_times(self, chunks: list[Any]) -> Array:
        """All the times. Dates are parsed together, since any one may show whether the day comes first."""
        is_text = [not isinstance(chunk, np.ndarray) for chunk in chunks]
        places = np.flatnonzero(np.repeat(is_text, list(map(len, chunks))))
        blanks = (np.zeros(len(own)) if text else own for own, text in zip(chunks, is_text, strict=True))
        times = np.concatenate(list(blanks))
        if len(places):
            text = cells.joined_text(list(itertools.compress(chunks, is_text)))
            with self._naming(str(self._columns.time), text, places):
                times[places] = cells.free_form_times(text, self._columns.day_first)
        chunks.clear()
        return times

    def _grow(self, count: int) -> None:
        if count > len(self._numbers):
            require_room(count * sum(array.itemsize * array.shape[1] for array in self.values.values()))
            self._resize(count + count // 16)

    def _resize(self, count: int) -> None:
        """In place, so that there is never a second copy."""
        for array in (*self.values.values(), self._numbers):
            array.resize((count, *array.shape[1:]), refcheck=False)

    @contextmanager
    def _naming(self, column: str, own: Any, places: int | Array) -> Iterator[None]:
        """Report a `BadCell` with its row and column. `places` has each cell's row, or only the first's."""
        try:
            yield
        except cells.BadCell as error:
            place = places + error.place if isinstance(places, int) else int(places[error.place])
            value = str(own[error.place].as_py())[:60]
            raise DataError(f"{self.where(place)} has {value!r} under {column}, {error}.") from None

    def _arrange(self, episodes: Array, times: Array | None) -> tuple[Array, Array]:
        columns = self._columns
        missing = self._missing_rows()
        no_time = times is not None and np.isnan(times)
        for name, lacks in ((columns.episode, episodes < 0), (columns.time, no_time)):
            if np.any(lacks):
                row = self.where(int(np.argmax(lacks)))
                raise DataError(f"{row} has no value under {name}. Fill it in, or delete that row.")
        order = episodes.argsort(kind="stable") if times is None else np.lexsort((times, episodes))
        self._order = order = order.astype(np.int32)
        for array in (*self.values.values(), episodes[:, None], missing[:, None]):
            for column in array.T:
                column[:] = column[order]
        lasts = np.append(episodes[1:] != episodes[:-1], True)
        gaps = np.zeros(len(lasts), bool)
        flags = self.values["terminated"].any(1) & ~missing
        if times is not None:
            times[:] = times[order]
            gaps = self._gaps(times, lasts, lasts | flags)
        lasts |= flags
        starts = segment_starts(lasts)
        partial = np.repeat(
            np.logical_or.reduceat(gaps | missing, starts), np.diff(starts, append=len(lasts))
        )
        ends = lasts | gaps | np.append(missing[1:], False)
        if missing.all():
            raise DataError("every row has a missing value. Leave the empty column out of `columns`.")
        if missing.any():
            self._order = order[~missing]
            for array in self.values.values():
                for column in array.T:
                    column[: len(self._order)] = column[~missing]
                array.resize((len(self._order), array.shape[1]), refcheck=False)
        return ends[~missing], partial[~missing]

    def _missing_rows(self) -> Array:
        """A mask [N] of the rows with a missing value. If `terminated` is never false, blank is false."""
        if not (self.values["terminated"] == 0).any():
            np.nan_to_num(self.values["terminated"], copy=False)
        missing = np.zeros(len(self._numbers), bool)
        for role, names in self._roles.items():
            for name, column in zip(names, self.values[role].T, strict=True):
                missing |= np.isnan(column)
                if self._columns.missing == "refuse" and missing.any():
                    others = f", as do {missing.sum() - 1:,} more" * int(missing.sum() > 1)
                    raise DataError(f"{self.where(int(missing.argmax()))} lacks {name}{others}. {_SKIP}.")
        return missing

    def _gaps(self, times: Array, lasts: Array, ends: Array) -> Array:
        """A mask [N] of the rows whose episode continues, but not one step later. `lasts` end episodes."""
        columns, steps = self._columns, np.empty(len(times), np.float32)
        np.subtract(times[1:], times[:-1], out=steps[:-1], casting="same_kind")
        steps[-1] = 1
        if (repeated := (steps == 0) & ~lasts).any():
            row = int(repeated.argmax())
            fix = "if they belong to different machines or runs, set columns.episode"
            if columns.episode:
                fix = "if the clocks went back, give the times in UTC or with their offset"
            raise DataError(
                f"{self.where(row)} and {self.where(row + 1)} have the same {columns.time}, in one episode. "
                f"Delete one of them, or {fix}."
            )
        if ends.all():
            return np.zeros(len(times), bool)
        usual = np.quantile(steps[~ends], 0.5, method="lower", overwrite_input=True)
        self._refuse_midnight(times, steps, lasts, float(usual))
        if columns.gaps == "join":
            return np.zeros(len(times), bool)
        gaps: Array = ~ends & ((steps > usual * MOST_STEP_RATIO) | (steps < usual / MOST_STEP_RATIO))
        if columns.gaps == "refuse" and gaps.any():
            row = int(gaps.argmax())
            raise DataError(
                f"{self.where(row)} and {self.where(row + 1)} are {steps[row] / usual:.3g} usual steps apart "
                f"under {columns.time}, and the table has {gaps.sum():,} such gaps. If steps are missing "
                'there, set columns.gaps="cut". If no decision was taken, set columns.gaps="join".'
            )
        return gaps

    def _refuse_midnight(self, times: Array, steps: Array, lasts: Array, usual: float) -> None:
        """Refuse times of day with no dates in an episode that passes midnight, which would sort wrongly."""
        for day in (own for own in _DAYS if 0 <= times.min() <= times.max() < own):
            starts, ends = segment_starts(lasts), np.flatnonzero(lasts)
            spans_midnight = times[starts] + day - times[ends] <= usual * MOST_STEP_RATIO
            crosses = spans_midnight & (np.maximum.reduceat(steps * ~lasts, starts) > max(day / 4, 2 * usual))
            runs_on = spans_midnight & (self._order[starts] == self._order[ends] + 1) & (ends - starts > 1)
            crosses |= runs_on & (2 * runs_on.sum() > spans_midnight.sum())
            if crosses.any():
                raise DataError(
                    f"the episode of {self.where(int(starts[crosses.argmax()]))} seems to pass midnight, and "
                    f"{self._columns.time} has no dates. Give each row's date too."
                )


def _without_blanks(rows: Array, batch: list[Any]) -> Array:
    """Remove the entirely blank rows from `batch` in place, and return the other rows' numbers."""
    blank = np.ones(len(rows), bool)
    for column in batch:
        blank &= cells.blanks(column)
        if not blank.any():
            return rows
    batch[:] = [column.filter(~blank) for column in batch]
    return rows[~blank]
