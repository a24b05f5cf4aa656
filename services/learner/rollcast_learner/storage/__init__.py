"""Checkpoints, in the current format and in earlier ones."""
