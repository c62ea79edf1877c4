"""Running the user's code so that it can neither stall nor stop the worker."""
