"""What the steps on one worker share: its limits, its `deps`, the files that it holds and what it knows of failures."""
