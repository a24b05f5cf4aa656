"""`rollcast import`: converting a Stable-Baselines3 model to a policy file."""
