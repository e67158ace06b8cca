"""The step loop, and the work that it does between steps."""
