"""Deep Q-learning, which uses only Rollcast's public API."""
