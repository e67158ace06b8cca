"""The contract between a shard and its callers: the `tokenloom.v1` messages, their rules and their errors."""
