"""The errors that end a command with a message instead of a traceback."""

import errno
import os
from collections.abc import Collection, Sequence

from rollcast_proto.secrets import scrubbed

_PACKAGES = {
    "atari": "ale-py opencv-python-headless",
    "mujoco": "gymnasium[mujoco]",
    "pettingzoo": "pettingzoo mpe2",
}
"""The packages of each extra that an env server may need. Installing the extra itself would add torch."""


class RollcastError(RuntimeError):
    """A run or a command failed. The message gives the cause, and the command exits with status 1."""

    exit_status = 1

    def __str__(self) -> str:
        return scrubbed(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class UsageError(RollcastError, ValueError):
    """An argument or a setting is wrong. The message gives the fix, and the command exits with status 2."""

    exit_status = 2


class DiskError(RollcastError):
    """Something that a run must keep could not be written."""


class NoSuchAttribute(UsageError):
    """A change names attributes that the env lacks. This does not count as an env fault."""

    def __init__(self, text: str, names: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.names = list(names)


class TooManyItems(UsageError):
    """An observation exceeds its bound. Skipping it would bias training against the largest episodes."""

    def __init__(self, text: str, names: Collection[str] = ()) -> None:
        """`names` are the parts that overflowed."""
        super().__init__(text)
        self.names = sorted(names)


class LateMask(UsageError):
    """An env that began with no action masks has given one. Retrying, as after an env fault, cannot help."""

    def __init__(self, text: str = "") -> None:
        super().__init__(
            text
            or "the env gives info['action_mask'] now, but gave none at its first `reset`, so its masks "
            "would be ignored. Give one there too."
        )


class ForbiddenAction(UsageError):
    """A policy chose an action that the env must not get. This does not count as an env fault."""


class ProtocolError(ValueError):
    """A message that cannot be used. Its receiver drops it, counts it and goes on."""


def printable(text: str) -> str:
    """Text from an env, fit to be shown: with no secrets, and no control characters but newlines."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in scrubbed(text))


def disk_trouble(error: OSError, where: object) -> str:
    """Describe a failed write. The advice to free space is given only if the disk is full."""
    fix = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
    return f"cannot write to {where}: {error.strerror or error}. {fix}, and run the same command again."


def advice_in_image(packages: str = "its package") -> str:
    """A sentence on how to add packages to a Rollcast container image, or nothing outside of one."""
    return (
        f" Build the images again, with {packages} in SIMULATORS." if "ROLLCAST_IMAGE" in os.environ else ""
    )


def missing_extra(purpose: str, extra: str) -> UsageError:
    fix = advice_in_image(_PACKAGES.get(extra, f"rollcast[{extra}]"))
    return UsageError(
        f"{purpose} needs the `{extra}` extra." + (fix or f" Add it with: pip install 'rollcast[{extra}]'")
    )
