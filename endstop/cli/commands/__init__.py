"""The commands, a few related ones to a file. `contents.py` lists them."""
