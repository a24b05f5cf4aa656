"""Experience in the forms that training reads: horizons, batches, the replay buffer and episode returns."""
