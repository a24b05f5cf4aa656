"""Using a run's results: evaluating, diagnosing, plotting, exporting and verifying it."""
