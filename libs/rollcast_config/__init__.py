"""Builds a complete config from files, flags and presets, and tracks changes to it during a run."""
