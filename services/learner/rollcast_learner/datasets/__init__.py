"""Datasets: read from files, checked against an env, and held as a replay buffer."""
