"""What the off-policy algorithms share."""
