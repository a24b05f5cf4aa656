"""Rows of the run's CSV files."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from rollcast_proto.errors import printable


def cell(value: Any) -> Any:
    """Text from an env stays text: one line, and never a formula to a spreadsheet."""
    if not isinstance(value, str):
        return value
    text = printable(value).replace("\n", "\\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
