"""Decides what each step computes and who holds the KV cache. It is plain data, without torch."""
