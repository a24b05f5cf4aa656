"""The learner: leases groups, assembles horizons, trains, publishes weights and writes the run folder."""
