"""What an agent carries from one run to the next: two interfaces, and each of them on SQLite."""

from endstop.memory.interfaces import Episode, Feedback, Memory
from endstop.memory.sqlite import SQLiteFeedback, SQLiteMemory

__all__ = ["Episode", "Feedback", "Memory", "SQLiteFeedback", "SQLiteMemory"]
