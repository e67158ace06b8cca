"""What the dialects share. Nothing here imports a dialect.

- `body.py` has the base of every request body, `fields.py` the types of common fields, and `unsupported.py` the fields
  that must be refused where they are not implemented.
- `sampling.py` and `guidance.py` have the fields for sampling and for grammars.
- `submitting.py` is how a handler starts its requests. It applies `replica_hints.py`, which work in any body.
- `timing.py` makes the timing headers, and `openapi/` the document that describes all the routes.
"""
