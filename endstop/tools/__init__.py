"""Tools: the `@tool` decorator, and the ready-made ones."""
