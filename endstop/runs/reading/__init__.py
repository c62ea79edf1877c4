"""Reading one run: its status, events and effects, by query or by replaying its history."""
