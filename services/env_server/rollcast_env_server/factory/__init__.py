"""Builds an env from its settings, and the spec that describes it."""
