"""Turns a step's final states into tokens and logprobs (`sampler.py`), or into embeddings and scores (`pooling.py`).

A sampling field of a request is read once, into a sequence's `SamplingState` (`state.py`). One that changes single
logits is a rule in `penalties.py`. One that filters the distribution, as top-p does, belongs to `draws.py`.

Nothing here waits for the device. Each function starts its work, and returns a function that gives the results.
"""
