"""Parsing a table's cells as numbers, times and choices, in any common notation. Missing cells become NaN."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_learner.datasets.table_files import plain_name
from rollcast_proto.errors import missing_extra
from rollcast_proto.spaces import Array

try:
    import dateutil.parser
    import pyarrow as pa
    import pyarrow.compute as pc
except ImportError:
    raise missing_extra("a table", "tables") from None

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "-", "--", "?", "\\n"])
_TRUE, _FALSE = "^(true|t|yes|y|on)$", "^(false|f|no|n|off)$"
_NUMBER = r"^[+-]?(([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"
_GROUPS = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}
_CLOCK = r"t?(?P<clock>\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([ap]\.?m\.?)?\s*(z|utc|gmt)?\s*([+-]\d\d(:?\d\d)?)?)"
_DAY_AND_MONTH = re.compile(r"(?:\D*\s)?(\d{1,2})([./-])\s?(\d{1,2})\2\s?(?:\d\d){1,2}\b")
_EPOCH = datetime.datetime(1970, 1, 1)


class BadCell(Exception):
    """An invalid cell at the index `place`. The message continues "row N has VALUE, ..."."""

    def __init__(self, place: int, why: str) -> None:
        super().__init__(why)
        self.place = place


def require(good: Any, why: str) -> None:
    if not (good := np.asarray(good)).all():
        raise BadCell(int(good.argmin()), why)


def texts(cells: Any) -> Any:
    """The cells as trimmed lower-case text, with null for a blank."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string())))
    return pc.if_else(pc.equal(text, ""), None, text)


def blanks(cells: Any) -> Array:
    return np.asarray(cells.is_null(nan_is_null=True) if _is_numeric(cells) else texts(cells).is_null())


def _without_missing(cells: Any) -> Any:
    """Like `texts`, with null for every spelling of a missing value."""
    text = texts(cells)
    return pc.if_else(pc.is_in(text, _MISSING), None, text)


def _floats(cells: Any) -> Array:
    array: Array = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return array


def _is_numeric(cells: Any) -> bool:
    return any(is_a(cells.type) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def _matches(text: Any, pattern: str) -> Array:
    """A null matches anything."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(True))


class Numbers:
    """Parses one file's numbers. The decimal mark is inferred from the first batch that is unambiguous."""

    def __init__(self, mark: str | None) -> None:
        self.mark = mark

    def infer_mark(self, columns: Sequence[Any]) -> None:
        """Infer the decimal mark from a batch's numeric columns. Call this before parsing them."""
        spelled = [self._normalised(cells) for cells in columns if not (self.mark or _is_numeric(cells))]
        fits = [[_matches(text, self._pattern(mark)) for mark in ".,"] for text in spelled]
        dots, commas = (sum(np.count_nonzero(own[side] > own[1 - side]) for own in fits) for side in (0, 1))
        if dots or commas:
            self.mark = "." if dots >= commas else ","

    def __call__(self, cells: Any) -> Array:
        try:
            if _is_numeric(cells) or self.mark == ".":
                return _floats(cells)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
        text, mark = self._normalised(cells), self.mark or "."
        why = f"which is not a number with the decimal mark {mark!r}. Give plain numbers, without units"
        require(_matches(text, self._pattern(mark)), f"{why}, or list its values under columns.choices")
        if not self.mark:
            why = 'in which the mark may separate thousands. Set columns.decimal to "." or ","'
            require(_matches(text, "^[^.,]*$"), why)
        text = pc.replace_substring_regex(text, f"[{_GROUPS[mark]}]", "")
        return _floats(pc.replace_substring(text, ",", "."))

    def fit(self, cells: Any) -> bool:
        """Whether the first cell that has a value is a number."""
        first = self._normalised(cells.slice(0, 1000)).drop_null().slice(0, 1)
        return any(_matches(first, self._pattern(mark)).all() for mark in ".,")

    @staticmethod
    def _pattern(mark: str) -> str:
        return _NUMBER.format(mark=mark, groups=_GROUPS[mark])

    @staticmethod
    def _normalised(cells: Any) -> Any:
        text = pc.replace_substring(_without_missing(cells), "\u2212", "-")
        return pc.replace_substring_regex(pc.replace_substring_regex(text, _TRUE, "1"), _FALSE, "0")


def require_flags(cells: Any) -> None:
    if not _is_numeric(cells):
        require(
            _matches(_without_missing(cells), rf"{_TRUE}|{_FALSE}|^[\d.,]+$"),
            "which is not true, false, 1 or 0",
        )


def are_numbers(options: Sequence[Any]) -> bool:
    return all(isinstance(option, int | float) for option in options)


def positions(cells: Any, options: Sequence[Any], numbers: Numbers) -> Array:
    """The index of each cell's value among the `options`."""
    if are_numbers(options):
        values = numbers(cells)
        hits = np.isclose(values[:, None], np.array(options, float), 1e-7, 0)
        found, missing = np.where(hits.any(1), hits.argmax(1), np.nan), np.isnan(values)
    else:
        encoded = texts(cells).fill_null("").dictionary_encode()
        places = {plain_name(option): place for place, option in enumerate(options)}
        known = [places.get(plain_name(text), np.nan) for text in encoded.dictionary.to_pylist()]
        found, missing = (
            np.array(known, float)[encoded.indices],
            np.asarray(_without_missing(cells).is_null()),
        )
    require(missing | ~np.isnan(found), f"which is not among its columns.choices, {list(options)}. Add it")
    return found


def plain_times(cells: Any, numbers: Numbers) -> Array | None:
    """The cells as step numbers or microseconds, or None for dates that are not in ISO 8601."""
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return _floats(cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()))
    if pa.types.is_duration(cells.type) or pa.types.is_time64(cells.type):
        return _floats(cells.cast(pa.int64()))
    if _is_numeric(cells) or numbers.fit(cells):
        numbers.infer_mark([cells])
        return numbers(cells)
    for zone in (None, "UTC"):
        try:
            return _floats(cells.cast(pa.timestamp("us", zone)).cast(pa.int64()))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            continue
    return None


def free_form_times(cells: Any, day_first: bool | None) -> Array:
    """Free-form dates as microseconds. For speed, each distinct date and time of day is parsed once."""
    text = _without_missing(cells)
    clocks = pc.struct_field(pc.extract_regex(text, re.sub(r"\((?!\?)", "(?:", _CLOCK)), "clock")
    dates = pc.utf8_trim(pc.replace_substring_regex(text, _CLOCK, " "), " ,")
    dates, clocks = (own.fill_null("").dictionary_encode() for own in (dates, clocks))
    spelled = dates.dictionary.to_pylist()
    pairs = {
        n: (int(m[1]), int(m[3]), m[2]) for n, date in enumerate(spelled) if (m := _DAY_AND_MONTH.match(date))
    }
    if day_first is None and pairs:
        if any(first > 12 or mark == "." for first, _, mark in pairs.values()):
            day_first = True
        elif all(second <= 12 for _, second, _ in pairs.values()) and len(pairs) > 1:
            why = "whose day may come first or second. Set columns.day_first to true or false"
            require(~np.isin(dates.indices, list(pairs)), why)
    days = np.array([_microseconds(date, bool(day_first) and n in pairs) for n, date in enumerate(spelled)])
    days[[n for n, pair in pairs.items() if (pair[1] if day_first else pair[0]) > 12]] = np.nan
    times = (
        days[dates.indices]
        + np.array([_microseconds(own) for own in clocks.dictionary.to_pylist()])[clocks.indices]
    )
    missing = np.asarray(text.is_null())
    require(missing | ~np.isnan(times), "which is not a date like the others. Write it as 2024-01-31 13:00")
    return np.where(missing, np.nan, times)


def _microseconds(text: str, day_first: bool = False) -> float:
    """A date or a time of day, in microseconds from the start of 1970."""
    try:
        moment = dateutil.parser.parse(text.upper(), default=_EPOCH, dayfirst=day_first) if text else _EPOCH
    except (ValueError, OverflowError):
        return np.nan
    since = moment.replace(tzinfo=None) - _EPOCH - (moment.utcoffset() or datetime.timedelta())
    return since / datetime.timedelta(microseconds=1)


def ranks(chunks: Sequence[Any]) -> Array:
    """Each episode name's rank, or -1 for a blank. Numbers and dates are sorted by value."""
    encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode().combine_chunks()
    names, keys = encoded.dictionary, np.zeros(len(encoded.dictionary))
    try:
        if Numbers(None).fit(names):
            keys = Numbers(".")(names)
        elif len(names) and _matches(names, r"^\d+[./-]\d+[./-]\d+").all():
            keys = free_form_times(names, None)
    except BadCell:
        pass
    order = np.lexsort((np.asarray(pc.rank(names)), keys))
    numbers: Array = np.append(order.argsort(), -1).astype(np.int32)[encoded.indices.fill_null(-1)]
    return numbers


def joined_text(chunks: Sequence[Any]) -> Any:
    return pa.concat_arrays([chunk.cast(pa.string()) for chunk in chunks])
