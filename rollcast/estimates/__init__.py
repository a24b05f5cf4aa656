"""Off-policy evaluation: a policy's return, estimated from logged episodes with no env."""
