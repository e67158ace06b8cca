"""Translators: each parses its API's bodies into `Request`s and renders a `Submission`'s events."""
