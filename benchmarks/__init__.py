"""Measurements of speed and quality. As a regular package, this cannot be hidden by an installed one of its name."""
