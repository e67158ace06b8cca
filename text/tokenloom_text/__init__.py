"""Text to tokens and back: the tokenizer, incremental detokenizing and stop strings."""
