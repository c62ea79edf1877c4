"""The steps that call a tool, rehearse a call for a fork, or undo one."""
