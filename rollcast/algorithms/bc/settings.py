"""The `bc` table."""

from rollcast_config.algorithms import OfflineSettings


class BcSettings(OfflineSettings):
    pass
