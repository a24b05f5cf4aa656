"""The `rollcast` command. It imports little until it can turn any failure into one message."""

import os
import signal
import sys

from rollcast_proto.errors import RollcastError, printable
from rollcast_runtime.streams import scrub_output, use_utf8, write_line


def main() -> None:
    use_utf8()
    scrub_output()
    try:
        from rollcast_runtime.machine import QUIET_THREADS

        # Thread pools read their settings when NumPy and torch load, so those load only after this.
        os.environ.update(QUIET_THREADS | dict(os.environ))
        from rollcast.cli.app import run_command

        arguments = sys.argv[1:]
        del sys.argv[1:]  # the user's code may parse them, and they are not its own
        sys.exit(run_command(arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except RollcastError as error:
        write_line(sys.stderr, f"error: {printable(str(error).rstrip())}")
        sys.exit(error.exit_status)
