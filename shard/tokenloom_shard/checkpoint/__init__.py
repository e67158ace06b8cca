"""Reads a model's files: its config, its family and its tensors."""
