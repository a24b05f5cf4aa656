"""The envs of a group: many ordinary ones, or one that is vectorised natively."""
