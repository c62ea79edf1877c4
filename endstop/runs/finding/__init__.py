"""Finding runs by what each has told the server: listings and filters. Nothing here replays a run."""
