"""Acting on a run from outside: callbacks, forks and trackers."""
