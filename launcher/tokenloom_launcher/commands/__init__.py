"""The commands that serve nothing. Each has a function `run`, and is imported only when it is asked for."""
