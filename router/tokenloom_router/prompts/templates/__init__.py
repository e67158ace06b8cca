"""Renders a conversation with a model's chat template.

- `chat_template.py` loads a template, and gives it messages in the form that it takes. `sandbox.py` compiles it.
- `limits.py` finds the shapes of conversation that a template fails on, and `repairs.py` rewrites them.
- `tekken.py` has templates for Mistral's models that lack one.
"""
