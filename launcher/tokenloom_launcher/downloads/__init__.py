"""Finds the files of models and adapters: in a folder, in the Hub's cache, or on the Hub."""
