"""The networks that turn a step's batch into hidden states and logits.

The engine knows only `Network` (`network.py`). Our own are the `Decoder` and the `Encoder`; `fallback/` has those that
transformers runs. In ours, a layer is a mixer (`mixers/`) and an MLP (`mlps/`), both made of the tensor-parallel
layers in `linear.py`. `layer.py` has the tables of their kinds, from which a row of checkpoint/families/ picks.

A new model whose mechanisms all exist needs only such a row. A new kind of layer is a file in `mixers/` or `mlps/`, and
a line in `layer.py`; the decoder does not change. docs/contributing.md has the steps.
"""
