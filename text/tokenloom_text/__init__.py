"""Text on the way in and out: a model's files, its tokenizer, incremental detokenizing and stop strings."""
