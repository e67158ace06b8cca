"""Fallback models: those that are not among our families, and that the code of transformers runs.

`paged.py` puts our attention and KV cache into such a model. `padded.py` runs it as it is, where that is not possible.
"""
