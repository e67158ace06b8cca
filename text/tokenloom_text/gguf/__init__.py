"""Turns a GGUF file's header into the small files of a model folder. The weights stay where they are."""
