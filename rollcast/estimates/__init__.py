"""What a policy would earn, estimated from logged episodes with no env."""
