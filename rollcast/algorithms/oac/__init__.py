"""Optimistic actor-critic."""
