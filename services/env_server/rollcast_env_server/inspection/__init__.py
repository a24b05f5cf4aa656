"""Inspects an env before a run starts: its spaces, its determinism and its timing."""
