"""The OpenAPI document, which `/docs` shows. It is made from the endpoints' own types and docstrings.

What those do not say is added from three places: `fields/` describes each field, `limits.py` has the limits that are
checked after parsing, and `routes.py` groups the routes and gives their examples.
"""
