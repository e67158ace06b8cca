"""The commands that serve nothing. Each module has `add_flags` and `run`, and is imported only when it is asked for."""
