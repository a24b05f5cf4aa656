"""What a run tells its user: files, metrics and status."""
