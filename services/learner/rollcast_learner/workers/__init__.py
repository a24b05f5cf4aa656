"""The learner's side of the workers: admitting them, leasing groups, and assembling horizons."""
