"""Mixers: the half of a layer that moves information between tokens, and the only half that caches anything.

A new kind is a file here with a subclass of `Mixer` (`base.py`), and a line in `MIXERS` (`../layer.py`). A family
then names it in its `mixers`. `relative_bias.py` is a short one to follow; docs/contributing.md has the steps.
"""
