"""Stands in for both agents' model when none is configured. It understands nothing, and matches words."""

import json
import re

from endstop import Call, ToolResult
from endstop.models import ModelRequest
from endstop.testing import call


async def play(request: ModelRequest) -> list[str | Call]:
    role = _lead if any(tool.name == "reader" for tool in request.tools) else _reader
    results = [message for message in request.messages if isinstance(message, ToolResult)]
    return role(request.messages[0].text, results)


def _lead(question: str, results: list[ToolResult]) -> list[str | Call]:
    if not results:
        return [call("list_files")]
    listing, *readings = results
    if not readings:
        names = re.findall(r"\S+\.md", listing.content)
        return [call("reader", task=f"{name}: {question}") for name in names]
    read = [json.loads(each.content) for each in readings if each.tool == "reader" and each.status == "ok"]
    evidence = [each for findings in read for each in findings["evidence"]]
    answer = " ".join(each["quote"] for each in evidence) or "The documents don't say."
    gaps = [each.text for each in readings if each.status != "ok"]
    return [call("submit_output", answer=answer, evidence=evidence, gaps=gaps)]


def _reader(task: str, results: list[ToolResult]) -> list[str | Call]:
    name, _, question = task.partition(": ")
    if not results:
        return [call("read_file", path=name)]
    sentences = re.findall(r"[A-Z][^.\n]*\.", results[0].content)
    best = max(sentences, key=lambda sentence: len(_words(sentence) & _words(question)), default="")
    evidence = [{"document": name, "quote": best}] if _words(best) & _words(question) else []
    return [call("submit_output", evidence=evidence)]


def _words(text: str) -> set[str]:
    """The first letters of the longer words, so that "fail" meets "failed"."""
    return {word[:4] for word in re.findall(r"[a-z]{4,}", text.lower())}
