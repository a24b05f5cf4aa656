"""A DataFrame that is given as `data` becomes a Parquet file, and is then read as any table is."""

import hashlib
from pathlib import Path
from typing import Any

from rollcast_proto.errors import UsageError, missing_extra
from rollcast_runtime.files import replace_file


def is_frame(data: Any) -> bool:
    """Whether `data` is a DataFrame of pandas, Polars or any library with Arrow's stream interface."""
    return hasattr(data, "__arrow_c_stream__")


def saved_frame(frame: Any, folder: Path) -> Path:
    """Save it as Parquet, named by its hash, so that no other frame replaces the one a run began with."""
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("a DataFrame", "tables") from None
    if hasattr(frame, "select_dtypes"):  # in pandas a column may mix types, and the index may be the time
        frame = frame.reset_index(drop=not any(set(frame.index.names) - set(frame.columns)))
        frame = frame.astype({name: "string" for name, kind in frame.dtypes.items() if kind.name == "object"})
    try:
        pa.parquet.write_table(pa.table(frame), stream := pa.BufferOutputStream())
        content = stream.getvalue()
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(path := folder / f"data-{hashlib.sha256(content).hexdigest()[:12]}.parquet", content)
    except (pa.ArrowException, ValueError, OSError) as error:
        raise UsageError(f"the DataFrame cannot be saved in {folder}: {error}.") from None
    return path
