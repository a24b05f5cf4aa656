"""Envs that a user's own loop drives, through `rollcast.VectorEnv`."""
