"""What the services agree on: messages and their codec, spaces, seeds and the config."""
