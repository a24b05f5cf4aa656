"""Experience, as algorithms and scores read it."""
