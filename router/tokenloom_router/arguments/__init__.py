"""Reads a tool call's arguments in the notation that the model writes, and gives them as JSON."""
