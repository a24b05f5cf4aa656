"""What every service runs on: sockets, leases, logging, health, metrics and shutdown. No torch."""
