"""From a checkpoint's files to a network that runs."""
