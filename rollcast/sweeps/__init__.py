"""`rollcast sweep`: many runs, over a grid of settings or an Optuna search."""
