"""For testing your agents: a scripted model, and the real loop with no server. See also `fixtures`."""

from endstop.runs.handles.exporting import export
from endstop.testing.conversation import InMemoryConversation, InMemoryTurn, conversation_in_memory
from endstop.testing.in_memory import run_in_memory
from endstop.testing.recording import replay
from endstop.testing.scripted import ScriptedModel, call, cited, reasoning

__all__ = [
    "InMemoryConversation",
    "InMemoryTurn",
    "ScriptedModel",
    "call",
    "cited",
    "conversation_in_memory",
    "export",
    "reasoning",
    "replay",
    "run_in_memory",
]
