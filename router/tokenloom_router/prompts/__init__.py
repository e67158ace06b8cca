"""Turns what a client wrote into what a shard computes on, whatever the dialect. Nothing here knows HTTP.

- `validation.py` makes sequences of `Request`s. It tokenizes with `generation_input.py` or `pooling_input.py`, bounds
  what the sequences cost together with `cost_limits.py`, and asks `capabilities.py` what the model can do.
- `infilling.py` has the prompts that ask for the middle of a text.
- `request_limits.py` has the limits that a dialect applies earlier, as it makes its requests.
- `templates/` renders a conversation, and `tools/` makes its tools usable.
- `formats/` finds how a model writes its replies and makes their grammar and their parser.
- `media.py` has images, video and audio encoded and placed in the prompt. `media_sources.py` fetches their bytes.
- `tokenizer.py` keeps long texts from holding up short ones.
"""
