"""Models that are not among our families, run by the code of transformers."""
