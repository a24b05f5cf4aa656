"""`rollcast serve`: a trained policy over HTTP, which can log its decisions and learn from their rewards."""
