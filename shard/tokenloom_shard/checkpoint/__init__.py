"""Reads a model's files.

`config.py` reads config.json by the model's row in `families/`, and `split.py` divides dimensions among ranks. The
launcher uses these and `quantization_config.py`, so neither they nor what they import may import torch.

`reader.py` gives the weights. It gets them from a `TensorSource`: that of `safetensors_source.py`, or that of `gguf/`.
"""
