"""Finds out whether a run is offline. That decides which processes to start, before any opens the run."""

from rollcast_config.algorithms import is_offline
from rollcast_config.reading import find_saved_settings
from rollcast_proto.config import Settings
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.trust import require_trust


def trains_offline(settings: Settings, folder: RunFolder) -> bool:
    """Whether the run trains on a dataset alone. A resumed run keeps its algorithm unless one is given."""
    if "algo" in settings:
        return is_offline(settings["algo"])
    saved = find_saved_settings(folder.path)
    if "data" not in saved:
        return False
    require_trust(saved, folder.path, folder.origin(), ["algo"])
    return is_offline(saved.get("algo", "ppo"))
