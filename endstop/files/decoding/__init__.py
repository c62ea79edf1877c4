"""From a file as people have it to the pictures, PDFs and text that a model takes. Read `opening.py` first.

This is the only code that decodes a file. It runs in the child process of `inspection.py`, which starts in a fraction
of a second because nothing here imports the rest of Endstop.
"""
