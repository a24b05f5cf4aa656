"""What every algorithm stands on: its base class, its gradient steps and its saved state."""
