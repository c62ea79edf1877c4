"""The steps around the rounds of a run: describing its agent, taking in its input, reviewing and remembering."""
