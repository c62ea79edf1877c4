"""A lead agent that hands each document to a reader of its own, all at once, and writes a typed report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endstop import AgentConfig, Budget
from endstop.tools import workspace_tools
from pydantic import BaseModel, Field

from model_choice import choose_model
from research.script import play

DOCUMENTS = Path(__file__).with_name("documents")


class Evidence(BaseModel):
    document: str = Field(description="The file's name.")
    quote: str = Field(min_length=1, description="Its exact words, without line numbers.")


class Findings(BaseModel):
    """What the document says on the question. Give no evidence if it says nothing."""

    evidence: list[Evidence]


class Report(BaseModel):
    """The answer to the question, with the evidence that it rests on."""

    answer: str
    evidence: list[Evidence]
    gaps: list[str] = Field(description="What the documents leave open, and any that couldn't be read.")


def quotes_are_real(answer: Findings | Report, context: Mapping[str, Any]) -> bool | str:
    texts = {path.name: path.read_text(encoding="utf-8") for path in DOCUMENTS.glob("*.md")}
    for each in answer.evidence:
        if " ".join(each.quote.split()) not in " ".join(texts.get(each.document, "").split()):
            return f"{each.document} doesn't say {each.quote!r}. Quote its exact words, or leave that out."
    return True


list_files, read_file, search_files = workspace_tools(DOCUMENTS)
model = choose_model("research", play)

reader = AgentConfig(
    name="reader",
    model=model,
    instructions="Reads one document, and quotes what bears on a question. Be brief, and infer nothing.",
    tools=[read_file, search_files],
    output_schema=Findings,
    accept=quotes_are_real,
    budget=Budget(max_llm_calls=6, on_max="wrap_up"),
)

lead = AgentConfig(
    name="lead",
    model=model,
    instructions=(
        "Answer the question from a folder of documents. List them. Then, in one turn, call the reader once "
        "for each document that may matter, with its name and the question. Report what the readers found."
    ),
    tools=[list_files, reader.as_tool()],
    output_schema=Report,
    accept=quotes_are_real,
    # The readers draw on these tokens too.
    budget=Budget(max_llm_calls=8, max_tokens=200_000, on_max="wrap_up"),
)
