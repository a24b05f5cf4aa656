"""Networks, distributions and the normaliser, shared by the learner, the replicas and loaded agents."""
