"""Checkpoints, in today's format and in earlier ones."""
