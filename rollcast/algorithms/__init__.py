"""The built-in algorithms, which use the same interface as a user's. Each is imported on first use."""

from functools import partial
from pkgutil import resolve_name

from rollcast_config.built_in import BUILT_IN, BuiltIn

for _class in ("PPO", "SAC", "CrossQ", "OAC", "DQN", "BC", "IQL", "Distil"):
    _name = _class.lower()
    BUILT_IN[_name] = BuiltIn(
        algorithm=partial(resolve_name, f"{__name__}.{_name}.algorithm:{_class}"),
        table=partial(resolve_name, f"{__name__}.{_name}.settings:{_name.title()}Settings"),
    )
