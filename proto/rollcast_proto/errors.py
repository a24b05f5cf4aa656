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
"""The extras that an env server may need, without Rollcast's own need of torch."""


class RollcastError(RuntimeError):
    """The run or the command failed. The text names the cause."""

    exit_status = 1

    def __str__(self) -> str:
        return scrubbed(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class UsageError(RollcastError, ValueError):
    """Bad usage or config. The text names the cause and the fix."""

    exit_status = 2


class DiskError(RollcastError):
    """Something that a run must keep could not be written."""


class NoSuchAttribute(UsageError):
    """A change names attributes that the env lacks. That is no fault of the env's."""

    def __init__(self, text: str, names: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.names = list(names)


class TooManyItems(UsageError):
    """An observation is past its bound. To go on would drop the very episodes that are largest."""

    def __init__(self, text: str, names: Collection[str] = ()) -> None:
        """`names` are those of the parts that lack room."""
        super().__init__(text)
        self.names = sorted(names)


class LateMask(UsageError):
    """An env that began with no action masks has given one. That is no passing fault of the env's."""

    def __init__(self, text: str = "") -> None:
        super().__init__(
            text
            or "the env gives info['action_mask'] now, but gave none at its first `reset`, so its masks "
            "would be ignored. Give one there too."
        )


class ForbiddenAction(UsageError):
    """A policy chose an action that the env must not get. That is no fault of the env's."""


class ProtocolError(ValueError):
    """A message that cannot be used. Its receiver drops it, counts it and goes on."""


def printable(text: str) -> str:
    """Text from an env, fit to be shown: with no secrets, and no control characters but newlines."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in scrubbed(text))


def disk_trouble(error: OSError, where: object) -> str:
    """What went wrong with a write. Only a full disk is called one."""
    fix = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
    return f"cannot write to {where}: {error.strerror or error}. {fix}, and run the same command again."


def advice_in_image(packages: str = "its package") -> str:
    """In one of Rollcast's images, where pip is of no use, a sentence on how to add packages."""
    return (
        f" Build the images again, with {packages} in SIMULATORS." if "ROLLCAST_IMAGE" in os.environ else ""
    )


def missing_extra(purpose: str, extra: str) -> UsageError:
    fix = advice_in_image(_PACKAGES.get(extra, f"rollcast[{extra}]"))
    return UsageError(
        f"{purpose} needs the `{extra}` extra." + (fix or f" Add it with: pip install 'rollcast[{extra}]'")
    )
