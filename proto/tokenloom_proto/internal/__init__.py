"""Messages between the ranks of one shard group. They are no API: all ranks run the same version."""
