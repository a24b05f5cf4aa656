"""The base class of the config's tables, and the types of their keys, which accept values such as `1M`."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rollcast_proto.arguments import untagged
from rollcast_proto.secrets import without_secrets

_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmgb]?)", re.IGNORECASE)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}


def read_count(value: Any) -> Any:
    if isinstance(value, str):
        grouped = re.fullmatch(r"\d{1,3}(,\d{3}){2,}", value)  # one comma could be a decimal one
        match = _COUNT.fullmatch(value.replace(",", "") if grouped else value.strip())
        number = Decimal(match[1]) * _UNITS[match[2].lower()] if match else None
        if number is None or number % 1:
            raise ValueError("it must be a whole number, such as 5000, 1e6 or 1M")
        return int(number)
    return read_number(value)


def read_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _by_dotted_name(value: Any) -> Any:
    """Flatten nested tables, since TOML and `--set` read a name such as `actions.arm` as one."""
    if not isinstance(value, dict):
        return value
    flat: dict[str, Any] = {}
    for name, entry in value.items():
        inner = _by_dotted_name(entry).items() if isinstance(entry, dict) else None
        flat |= {name: entry} if inner is None else {f"{name}.{key}": own for key, own in inner}
    return flat


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | dict) else value


Whole = Annotated[int, BeforeValidator(read_count), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(read_count), Field(ge=1, lt=2**63)]
Real = Annotated[float, BeforeValidator(read_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Listed = BeforeValidator(_listed)
Dotted = BeforeValidator(_by_dotted_name)


def _wrapper_tables(value: Any) -> Any:
    if not isinstance(value := _listed(value), list | tuple):
        return value
    entries = [{"name": entry} if isinstance(entry, str) else entry for entry in value]
    if any(isinstance(entry, dict) and not isinstance(entry.get("name"), str) for entry in entries):
        raise ValueError('each wrapper needs a name, as in { name = "gymnasium.wrappers:ClipAction" }')
    return entries


def _check_tags(value: Any) -> Any:
    untagged(value)
    return value


Arguments = Annotated[dict[str, Any], AfterValidator(_check_tags)]
Wrappers = Annotated[list[dict[str, Any]], BeforeValidator(_wrapper_tables), AfterValidator(_check_tags)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")

    def __repr_args__(self) -> Any:
        return without_secrets(dict(super().__repr_args__())).items()
