"""The built-in algorithms. They come in by the same door as a user's: each is a `rollcast.Algorithm`."""
