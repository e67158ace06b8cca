"""Runs a planned step on the model. It takes plain chunks, and knows nothing of the planner or its sequences."""
