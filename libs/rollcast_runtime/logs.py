"""structlog set-up. Logs go to standard error, as text or as JSON lines."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict

from rollcast_proto.errors import printable
from rollcast_runtime.streams import write_line


class _Logger:
    def msg(self, line: str) -> None:
        write_line(sys.stderr, line)

    debug = info = warning = error = critical = msg


def configure_logging(role: str, log_format: str, level: str = "info") -> None:
    def add_role(_: Any, __: str, event: EventDict) -> EventDict:
        return {**event, "role": role}

    as_json = log_format == "json"
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso" if as_json else "%H:%M:%S", utc=as_json),
            structlog.processors.format_exc_info,
            add_role,
            structlog.processors.JSONRenderer() if as_json else _render_text,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: _Logger(),
    )


def _render_text(_: Any, __: str, event: EventDict) -> str:
    level = event.pop("level")
    head = f"{event.pop('timestamp')} {event.pop('role'):<10} {'' if level == 'info' else f'{level}: '}"
    blocks = [str(event.pop(key)).rstrip() for key in ("traceback", "exception") if key in event]
    line = head + str(event.pop("event")) + "".join(f"  {key}={value}" for key, value in event.items())
    return printable("\n".join([line, *blocks]))
