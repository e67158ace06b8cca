"""What each kind of layer reads from config.json, and what a family can fix about it.

Each module has a part of `ModelConfig`, whose fields come from the file, and a style, which comes from the family.
"""
