"""`VecNormalize`: whether a model was trained under one, and the statistics in its file."""

import base64
import math
import pickle
import pickletools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.importing.archive import Archive
from rollcast.importing.spaces import Space
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array

_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
_ARRAY_BUILDERS = ("ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer")
_TIME_STEPS = (0.0, 0.01, 0.02, 0.05, 0.1, 1.0)


class Statistics(NamedTuple):
    scales: dict[str, tuple[Array, Array]]  # the mean and standard deviation, by observation key
    clip: float


class _Stub:
    """Keeps the attributes of a pickled object whose package need not be installed."""

    origin = ""

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __call__(self, *arguments: Any) -> "_Stub":
        return _Stub()

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Reader(pickle.Unpickler):
    """Unpickles a `VecNormalize` with stubs for the `gym` or Gymnasium objects inside it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module.partition(".")[0] == "numpy" and name in _ARRAY_BUILDERS) or module == "collections":
            return super().find_class(module, name)
        return type(name, (_Stub,), {"origin": f"{module}.{name}"})


def read_statistics(path: Path, trusted: bool) -> Statistics | None:
    """The statistics of a saved `VecNormalize`, or None if it does not normalise observations."""
    if not trusted:
        raise UsageError(
            f"{path} is a pickle, which is not safe to read unless you trust its source. "
            "If you do, add --trust, or trust=True in Python."
        )
    try:
        with path.open("rb") as file:
            saved = _Reader(file).load()
        if (origin := getattr(saved, "origin", type(saved).__name__)) != _VEC_NORMALIZE:
            raise ValueError(f"it holds a {origin}, and only VecNormalize itself is known")
        if not saved.norm_obs:
            return None
        moments = saved.obs_rms if isinstance(saved.obs_rms, dict) else {"": saved.obs_rms}
        scales = {
            key: (np.asarray(moments[key].mean), np.sqrt(moments[key].var + saved.epsilon))
            for key in getattr(saved, "norm_obs_keys", None) or moments
        }
        if not all(np.isfinite(pair).all() for pair in scales.values()):
            raise ValueError("its statistics hold a NaN or an infinity")
        return Statistics(scales, min(float(saved.clip_obs), 1e30))
    except Exception as error:
        raise UsageError(
            f"{path} cannot be used ({error}). Give the file from `VecNormalize.save`."
        ) from None


def require_no_normaliser(archive: Archive, spaces: dict[str, Space], off_policy: bool) -> None:
    """Refuse a model unless its zip shows that no `VecNormalize` changed its observations."""
    if not any(space.kind == "Box" for space in spaces.values()):
        return
    if (recorded := archive.data.get("_last_original_obs", {})) is None:
        return
    normalised = _was_normalised(archive, spaces) if off_policy else bool(recorded) or None
    if normalised is False:
        return
    cause = "was trained" if normalised else "does not show whether it was trained"
    raise UsageError(
        f"the model in {archive.path} {cause} under VecNormalize, whose statistics are in a file of their "
        "own. Give that with --normaliser FILE --trust. If its observations were not normalised, add "
        "--no-normaliser, or normaliser=False in Python."
    )


def _was_normalised(archive: Archive, spaces: dict[str, Space]) -> bool | None:
    """Whether an off-policy model was trained under `VecNormalize`, or None if the zip does not show it.

    Under `VecNormalize`, `_last_obs` is `_last_original_obs` normalised, as float32. Otherwise it is the
    observation one step later.
    """
    originals, lasts = (_array_bytes(archive.data.get(name)) for name in ("_last_original_obs", "_last_obs"))
    boxes = {key: space for key, space in spaces.items() if space.kind == "Box"}
    if not boxes.keys() <= originals.keys() & lasts.keys():
        return False if all(space.is_image for space in boxes.values()) else None
    if any(len(originals[key]) != len(lasts[key]) for key in boxes):
        return True
    envs = archive.data["n_envs"]
    suspects = [
        [np.frombuffer(side[key], np.float32).astype(float) for side in (originals, lasts)]
        for key, space in boxes.items()
        if len(lasts[key]) == 4 * envs * math.prod(space.shape) and lasts[key] != originals[key]
    ]
    return False if not suspects or any(_are_both_raw(*pair) for pair in suspects) else None


def _are_both_raw(before: Array, after: Array) -> bool:
    """Whether two observations satisfy an exact relation that normalising one of them would break.

    The relations are: an element is unchanged, has moved by the velocity beside it, or is a cosine beside
    its sine. Mere closeness proves nothing, since a balanced pole is near 0 on both scales.
    """
    with np.errstate(invalid="ignore"):
        telling = np.abs(before - before.round()) > 1e-3  # a flag can keep its value under a normaliser
        neighbours = np.roll([before, after], -1, 1)
        predicted = before + np.multiply.outer(_TIME_STEPS, neighbours)
        moved = (np.abs(predicted - after) < 2e-7 * np.abs(before)).any((0, 1))
        on_circle = (np.abs(np.hypot([before, after], neighbours) - 1) < 2e-7).all(0)
    return bool((telling & (moved | on_circle | np.roll(on_circle, 1))).any())


def _array_bytes(described: Any) -> dict[str, bytes]:
    """The bytes of a pickled array, or of a dictionary's arrays by key. The pickle is scanned, not run."""
    if not described:
        return {}
    keys = [key for key in described if not key.startswith(":")] or [""]
    arguments = (
        argument for _, argument, _ in pickletools.genops(base64.b64decode(described[":serialized:"]))
    )
    # NumPy writes b"b" as the type of the empty array that it then fills.
    contents = [bytes(own) for own in arguments if isinstance(own, bytes | bytearray) and own != b"b"]
    return dict(zip(keys, contents, strict=True)) if len(keys) == len(contents) else {}
