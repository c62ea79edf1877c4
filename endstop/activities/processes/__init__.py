"""`@tool(process=True)`: a handler in a child process, which can be killed and may crash alone."""
