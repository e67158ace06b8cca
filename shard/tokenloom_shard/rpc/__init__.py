"""What opens the shard to other services: its ports, its keys, and the APIs that speak text."""
