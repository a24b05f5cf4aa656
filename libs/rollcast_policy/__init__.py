"""The policies' base class, networks and compiler, which the learner, replicas and loaded agents share."""
