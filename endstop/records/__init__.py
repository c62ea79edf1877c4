"""The data that runs record and exchange. It decides nothing, and any package may use it."""
