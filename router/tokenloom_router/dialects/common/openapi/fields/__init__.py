"""The descriptions of the fields, a file for each dialect. `descriptions.py` reads them."""
