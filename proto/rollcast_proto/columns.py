"""The `columns` table of the config: what a dataset's columns or arrays mean."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import field_validator

from rollcast_proto.config_types import Dotted, Listed, Table
from rollcast_proto.errors import UsageError

TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods"
HDF5_SUFFIXES = ".hdf5", ".h5"
_NOTES = ".md", ".pdf", ".toml", ".yaml", ".yml", ".py", ".ipynb", ".png", ".html", ".ini", ".db", ".lock"
"""Files that a folder of tables may also hold. Any other kind might contain data, so it is not ignored."""


def data_files(name: str) -> list[Path]:
    """The file that `--data` names, or the files of its folder. A Minari dataset has none."""
    path = Path(name)
    if not path.is_dir() or any((path / own).exists() for own in ("metadata.json", "data/metadata.json")):
        return [path] if path.is_file() else []
    known = {*TABLE_SUFFIXES, *HDF5_SUFFIXES, ".npz"} - {".txt"}
    files = sorted(own for own in path.iterdir() if not own.name.startswith((".", "~$", "_")))
    if inner := [own for own in files if own.is_dir()]:
        raise UsageError(f"--data {name} has the folder {inner[0].name}. Put all of its files in one folder.")
    if any(own.suffix.lower() in known & set(TABLE_SUFFIXES) for own in files):
        files = [own for own in files if not (own.suffix.lower() in _NOTES or own.stem.lower() == "readme")]
    else:
        files = [own for own in files if own.suffix.lower() in known]
    if len(kinds := sorted({own.suffix.lower() or own.name for own in files})) > 1:
        raise UsageError(f"--data {name} has {' and '.join(kinds)} files. Give a folder of one kind.")
    return files


def is_table(name: str) -> bool:
    return any(file.suffix.lower() in TABLE_SUFFIXES for file in data_files(name))


class ColumnsConfig(Table):
    observations: Annotated[list[str], Listed] = []
    """The table's columns that the policy observes."""
    actions: Annotated[list[str], Listed] = []
    """The table's columns that the policy chooses."""
    reward: str | None = None
    """The column of rewards. A leading `-` marks it as costs."""
    episode: str | None = None
    """The column that identifies each row's episode. If unset, each file is one episode."""
    time: str | None = None
    """The column of dates or step numbers. If unset, the rows must be in order."""
    terminated: str | None = None
    """The column that is true at a terminal step."""
    probability: str | None = None
    """The column with the logging policy's probability of each action."""
    bounds: Annotated[dict[str, list[Any]], Dotted] = {}
    """For data with no env, the range of each Box action by its column or array, as in `{ valve = [25, 60]
    }`. For an array, either bound may be a list with one value per element."""
    choices: Annotated[dict[str, list[Any]], Dotted] = {}
    """The possible values of each discrete action or observation by its column or array, as in `{ fan =
    ["off", "on"] }`. An array may have one such list per element."""
    missing: Literal["refuse", "skip"] = "refuse"
    """What to do if a row lacks a value: `refuse` the table, or `skip` the row."""
    gaps: Literal["refuse", "cut", "join"] = "refuse"
    """What to do if two rows are not one time step apart: `refuse` the table, `cut` the episode there, or
    `join` the rows as consecutive steps."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the numbers are ambiguous."""
    day_first: bool | None = None
    """Whether 01/02/2024 means 1 February, if the dates are ambiguous."""
    sheet: str | None = None
    """The workbook's sheet to read, if several have the columns."""

    @property
    def names(self) -> list[str]:
        """The columns whose bounds or choices are declared."""
        return [*self.bounds, *self.choices]

    def require_order_of(self, trained: "ColumnsConfig") -> None:
        """Refuse reordered columns or choices, since a trained policy knows them only by position."""
        lists = {key: (getattr(self, key), getattr(trained, key)) for key in ("observations", "actions")}
        lists |= {
            f"choices.{name}": (own, trained.choices.get(name, [])) for name, own in self.choices.items()
        }
        for name, sides in lists.items():
            ours, theirs = ([str(entry).casefold() for entry in side] for side in sides)
            if any(entry in theirs and theirs.index(entry) != place for place, entry in enumerate(ours)):
                raise UsageError(
                    f"columns.{name} is {sides[0]}, but the policy was trained on {sides[1]}. "
                    "Keep that order."
                )

    @field_validator("bounds")
    @classmethod
    def _ranges(cls, bounds: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if any(len(sides) != 2 for sides in bounds.values()):
            raise ValueError("it must give [low, high] for each action")
        return bounds

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for entry in choices.values():
            for options in entry if entry and isinstance(entry[0], list) else [entry]:
                if not (isinstance(options, list) and 0 < len(options) == len(set(map(str, options)))):
                    raise ValueError("it must list every option once")
        return choices
