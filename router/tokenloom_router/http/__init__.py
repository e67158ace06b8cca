"""HTTP itself. Nothing here knows a dialect's fields.

A request passes through these in order:

1. `connection.py` reads it from its socket, and bounds headers, pipelining and stalls. `turnstile.py` paces a burst.
2. `root_path.py` removes a proxy's prefix.
3. `endpoint.py` is its route. It checks the key with `access.py`, runs the dialect's handler, and maps errors.
4. `exchange.py` is what the handler gets. It reads the body, which `compression.py` expands and `json_body.py` parses.
5. `replies.py` sends JSON or a stream of events, and `long_json.py` writes a long one in pieces.

`pages/` has the two pages for a browser, `/docs` and `/playground`.
"""
