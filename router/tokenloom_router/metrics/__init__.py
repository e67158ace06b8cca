"""Logs, metrics and traces. This package may read every layer below it."""
