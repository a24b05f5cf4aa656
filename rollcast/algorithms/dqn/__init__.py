"""Deep Q-learning, written against Rollcast's public names alone."""
