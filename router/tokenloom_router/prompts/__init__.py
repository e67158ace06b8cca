"""Turns what a client wrote into what a shard computes on, whatever the dialect. Nothing here knows HTTP.

- `validation.py` makes sequences of `Request`s. It tokenizes with `generation_input.py` or `pooling_input.py`, bounds
  what the sequences cost together with `cost_limits.py`, and asks `capabilities.py` what the model can do.
- `request_limits.py` has the limits that a dialect applies earlier, as it makes its requests.
- `chat_template.py` renders a conversation, in `jinja_sandbox.py`. `template_limits.py` finds which of `repairs.py`
  a strict template needs first. `tekken_template.py` has templates for Mistral's models that lack one.
- `formats/` finds how a model writes its replies and makes their grammar and their parser.
- `media.py` has images, video and audio encoded and placed in the prompt. `media_sources.py` fetches their bytes.
- `tokenizer.py` keeps long texts from holding up short ones.
"""
