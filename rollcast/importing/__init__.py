"""`rollcast import`: a model of Stable-Baselines3 as a policy file."""
