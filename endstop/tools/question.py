"""`ask_user`: the tool by which a model puts a question to a person. The workflow does the waiting."""

from typing import Annotated

from pydantic import Field

from endstop.records.outcomes import NeedsPerson
from endstop.tools.function import tool


@tool(read_only=True)
def ask_user(question: Annotated[str, Field(min_length=1)]) -> NeedsPerson:
    """Ask the user a question, and wait for the answer. Use it only for what you can't find out yourself."""
    return NeedsPerson(kind="question", arguments={"question": question})
