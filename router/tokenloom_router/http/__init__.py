"""HTTP itself: connections, keys, bodies, endpoints and replies, and the OpenAPI document and the two pages."""
