"""The API reference: the OpenAPI document, and the words, limits and examples that it adds to the routes' types."""
