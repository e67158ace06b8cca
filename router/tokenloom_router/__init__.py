"""The HTTP front: dialects, validation, the queue, and the link to a shard."""
