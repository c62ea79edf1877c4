"""The AG-UI protocol over conversations. Read `route.py`, then `stream.py`."""
