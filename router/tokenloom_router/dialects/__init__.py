"""One module per API. Each parses into a `Call` and renders its events."""
