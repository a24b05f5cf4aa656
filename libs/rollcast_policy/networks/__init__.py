"""The pieces that policies are built from."""
