"""`run-batch --compare`: whether a batch's answers are those of an earlier output file, and if not, where they part.

`earlier.py` reads that file, `answers.py` leaves out of a reply what varies from run to run, `difference.py` finds the
first token that differs, `chance.py` tells which lines sample without a seed, and `report.py` gives the verdicts.
"""
