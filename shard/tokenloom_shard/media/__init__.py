"""Turns images, video and sound into embeddings for the decoder, on rank 0."""
