"""The errors that end a command with a message instead of a traceback."""

import errno

NO_WINDOWS = "Rollcast does not run on Windows itself. Install and run it inside WSL2."


class RollcastError(RuntimeError):
    """The run or the command failed. The text names the cause."""

    exit_status = 1


class UsageError(RollcastError, ValueError):
    """Bad usage or config. The text names the cause and the fix."""

    exit_status = 2


class ProtocolError(ValueError):
    """A message that cannot be used. Its receiver drops it, counts it and goes on."""


def printable(text: str) -> str:
    """Escape control characters, bar newlines, so that text from an env cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def disk_trouble(error: OSError, where: object) -> str:
    """What went wrong with a write. Only a full disk is called one."""
    fix = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
    return f"cannot write to {where}: {error.strerror or error}. {fix}, and run the same command again."


def missing_extra(purpose: str, extra: str) -> UsageError:
    return UsageError(f"{purpose} needs the `{extra}` extra. Add it with: pip install 'rollcast[{extra}]'")
