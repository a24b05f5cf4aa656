"""The `rollcast` command. It imports little until it can turn any failure into one message."""

import errno
import os
import signal
import sys

from rollcast.launch.parentage import report_to_parent
from rollcast.launch.threads import QUIET_THREADS
from rollcast_proto.errors import NO_WINDOWS, RollcastError, UsageError, disk_trouble, printable
from rollcast_runtime.streams import write_line


def main() -> None:
    # Thread pools read their settings when NumPy and torch load, so those load only after this.
    os.environ.update(QUIET_THREADS | dict(os.environ))
    report = report_to_parent()
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except RollcastError as error:
        if report:  # the parent shows it, once, however many children met it
            report(error.exit_status, str(error))
        else:
            write_line(sys.stderr, f"error: {printable(str(error).rstrip())}")
        sys.exit(error.exit_status)
    except SystemExit as end:
        if report and not end.code:
            report(0, "")  # which tells this from an env that ended the process
        raise


def _run() -> None:
    if sys.platform == "win32":
        raise UsageError(NO_WINDOWS)
    from rollcast.cli.app import build_app

    arguments = sys.argv[1:]
    del sys.argv[1:]  # the user's code may parse them, and they are not its own
    try:
        build_app()(arguments, prog_name="rollcast")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RollcastError(disk_trouble(error, error.filename or "the disk")) from None
        raise
