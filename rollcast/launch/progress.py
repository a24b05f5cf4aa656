"""The progress bar of `train`. Without a terminal, it prints a line every ten seconds instead."""

import html
import importlib
import json
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rollcast.results.status import progress_text
from rollcast_learner.progress_summary import ProgressSummary
from rollcast_proto.config import Config
from rollcast_proto.errors import printable
from rollcast_runtime.streams import discarding_if_closed, write_line

_LINE_SECONDS = 10.0
_JSON_FIELDS = ("steps", "mean_return", "success_rate", "headline", "steps_per_second", "seconds_left")


class Display:
    def __init__(self, show: bool, as_json: bool, live: bool = True) -> None:
        """Without `live`, it prints lines and never redraws the terminal."""
        self._show = show
        self._as_json = as_json
        self._next_line = 0.0
        self._shown_steps = 0
        self._last_line = ""
        self._repeats = 0
        self._trend: ProgressSummary | None = None
        self._relaying = threading.Lock()
        self._bar: Progress | None = None
        self._cell = _notebook_cell() if show else None
        if show and live and not as_json and sys.stderr.isatty():
            columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def relay(self, line: str) -> None:
        """Show a service's line above the bar. Repeats are only counted, as a simulator prints per env."""
        with self._relaying:
            if line == self._last_line or not line:
                self._repeats += bool(line)
                return
            self._report_repeats()
            self._last_line = line
            self._write(printable(line.expandtabs()))

    def update(self, status: Mapping[str, Any]) -> None:
        steps, over = status["steps"], status["status"] != "running"
        if self._cell is not None:
            bar = f'<progress value="{steps}" max="{status["total_steps"] or 1}"></progress>'
            text = progress_text(status)
            self._cell.update({"text/html": f"{bar} {html.escape(text)}", "text/plain": text}, raw=True)
        elif self._bar:
            text = progress_text(status, "\n")
            with discarding_if_closed(sys.stderr):
                self._bar.update(
                    self._task, completed=steps, total=status["total_steps"], description=text, refresh=True
                )
        elif self._show and steps != self._shown_steps and (over or time.monotonic() >= self._next_line):
            self._next_line = time.monotonic() + _LINE_SECONDS
            self._shown_steps = steps
            fields = {key: status.get(key) for key in _JSON_FIELDS}
            self.relay(_json_line("progress", **fields) if self._as_json else progress_text(status))

    def show_row(self, row: Mapping[str, Any], config: Config, done: bool) -> None:
        """Update the display from a row of progress.csv."""
        self._trend = self._trend or ProgressSummary(config)
        self._trend.add(row)
        total = config.horizons * config.horizon_steps
        left = (total - row["steps"]) / row["steps_per_second"]
        state = "finished" if done else "running"
        pace = {"status": state, "total_steps": total, "seconds_left": left, "waiting_for": None}
        self.update({**row, **pace, **self._trend.fields()})

    def close(self) -> None:
        with self._relaying:
            self._report_repeats()
        if self._bar:
            with discarding_if_closed(sys.stderr):
                self._bar.stop()

    def _report_repeats(self) -> None:
        if self._repeats:
            text = f"the last line came {self._repeats} more time{'s' * (self._repeats > 1)}"
            self._write(_json_line(text) if self._as_json else f"({text})")
            self._repeats = 0

    def _write(self, line: str) -> None:
        if self._bar:
            with discarding_if_closed(sys.stderr):
                self._bar.console.out(line, highlight=False)
        else:
            write_line(sys.stderr, line)


def _json_line(event: str, **fields: object) -> str:
    return json.dumps({"event": event, "role": "train", "level": "info", **fields})


def _notebook_cell() -> Any:
    """In Jupyter, a place in the cell's output that can be redrawn."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    return importlib.import_module("IPython.display").display(
        {"text/plain": "starting"}, raw=True, display_id=True
    )
