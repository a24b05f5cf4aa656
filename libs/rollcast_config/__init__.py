"""From what a user types to a whole config: files, flags, presets, and changes in mid-run."""
