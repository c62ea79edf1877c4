"""Beginning a run, whoever asks for it."""
