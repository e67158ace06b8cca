"""The server, the model that it serves, the life of a request on that model, and administration."""
