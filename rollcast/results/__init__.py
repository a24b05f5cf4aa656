"""Looking at a run: playing, plotting, exporting and verifying it."""
