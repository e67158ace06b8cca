"""Turns a step's final states into tokens, logprobs and embeddings."""
