"""An agent as its author describes it, the checks on that, and how a worker finds its code."""
