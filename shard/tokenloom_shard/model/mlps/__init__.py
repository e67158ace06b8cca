"""MLPs: the half of a layer that works on each token by itself.

A new kind is a file here with a subclass of `Mlp` (`base.py`), and a line in `MLPS` (`../layer.py`). A family then
names it as its `dense_mlp` or `sparse_mlp`. `dense.py` is a short one to follow; docs/contributing.md has the steps.
"""
