"""Adapts a PettingZoo env to a single Gymnasium env, without importing PettingZoo itself."""
