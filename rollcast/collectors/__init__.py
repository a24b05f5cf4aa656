"""Env servers and collectors for people who bring their own training loop."""
