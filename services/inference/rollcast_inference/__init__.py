"""The inference service: batches requests, keeps versions and runs the policy."""
