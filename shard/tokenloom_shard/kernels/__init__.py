"""The operations of a model, in plain torch (`reference`) and in faster forms behind the same interface."""
