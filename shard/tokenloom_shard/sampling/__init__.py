"""Turns a step's final states into tokens and logprobs (`sampler.py`), or into embeddings and scores (`pooling.py`).

A sampling field of a request is read once, into a sequence's `SamplingState` (`state.py`). One that changes single
logits is a rule in `penalties.py`. One that filters the distribution, belongs to `draws.py`: follow
`typical_p` there, which is plain torch. Only the commonest filters are built into the `draw` kernel.

Nothing here waits for the device. Each function starts its work, and returns a function that gives the results.
"""
