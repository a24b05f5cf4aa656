"""The `rollcast` command. It imports little until it can turn any failure into one message."""

import _thread
import itertools
import os
import signal
import sys
import threading
import traceback
from types import FrameType

from rollcast_proto.errors import RollcastError, printable
from rollcast_runtime.streams import scrub_output, use_utf8, write_line

_POSTPONE_SECONDS = 0.02
_MAX_POSTPONEMENTS = 250
_postponements = itertools.count()


def _interrupt(number: int, frame: FrameType | None) -> None:
    """An import can swallow KeyboardInterrupt or turn it into another error, so Ctrl-C waits for its end."""
    importing = any(outer.f_code.co_name == "_find_and_load" for outer, _ in traceback.walk_stack(frame))
    if not importing or next(_postponements) >= _MAX_POSTPONEMENTS:
        raise KeyboardInterrupt
    again = threading.Timer(_POSTPONE_SECONDS, _thread.interrupt_main)
    again.daemon = True
    again.start()


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    use_utf8()
    scrub_output(sys.stderr)  # the command adds standard output, where help could pass for a secret
    try:
        from rollcast_runtime.machine import QUIET_THREADS

        # Thread pools read their settings when NumPy and torch load, so those load only after this.
        os.environ.update(QUIET_THREADS | dict(os.environ))
        from rollcast.cli.app import run_command

        arguments = sys.argv[1:]
        del sys.argv[1:]  # so that user code which parses sys.argv does not see Rollcast's flags
        sys.exit(run_command(arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except RollcastError as error:
        write_line(sys.stderr, f"error: {printable(str(error).rstrip())}")
        sys.exit(error.exit_status)
