"""`rollcast sweep`: many runs, for a grid search, an Optuna search or population-based training."""
