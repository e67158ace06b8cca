"""Logs, metrics and traces. This package may read every layer below it, and they call it only as an `Observer`."""
