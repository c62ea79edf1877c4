"""The commands, a few related ones to a file. `app.py` lists them."""
