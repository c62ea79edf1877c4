"""Finding runs by what each has told the server: listings, filters and totals. Nothing here replays a run."""
