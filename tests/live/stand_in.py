"""A scripted model for the loopback provider, which does the checks' tasks from what each request really holds."""

import io
import json
import re

from PIL import Image
from pypdf import PdfReader

from tests.support.provider import Request, Search, Step, call, hang, say

COLOURS = {(255, 255, 0): "yellow", (0, 0, 255): "blue"}
PAGE = ("https://www.python.org/downloads/", "Download Python")


class StandIn:
    def __init__(self) -> None:
        self._has_counted = False

    def __call__(self, request: Request) -> Step:
        asked = "\n".join(request.user_texts)
        if "numbers from 1" in asked:
            was_cut, self._has_counted = self._has_counted, not self._has_counted
            return say("1 2 3 4 5 6") if was_cut else hang("1 2 3")
        if "Python's newest" in asked:
            found = {"searches": (Search("python", (PAGE,)),), "cites": (("is 3.15", PAGE),)}
            return say("3.15") if request.turns else say("The newest is 3.15.", **found)
        if not request.tools and "final_answer" not in request.system:
            return say(" ".join(re.findall(r"Open box \d\.|The word is '\w+'", json.dumps(request.body))))
        name, arguments = _next_call(request, asked)
        if request.tools:
            return call(name, **arguments).with_(thinking="It is 1216." if "primes" in asked else None)
        envelope = {"type": "tool_call", "calls": [{"id": "1", "name": name, "args": arguments}]}
        envelope = {"type": "final_answer", "output": arguments} if name == "submit_output" else envelope
        return say(json.dumps({"reply": envelope} if request.strict_schemas else envelope))


def _next_call(request: Request, asked: str) -> tuple[str, dict]:
    read = "\n".join([asked, *request.results])
    if "Order two" in asked:
        return "submit_output", {"items": [{"size": "large", "count": 2, "note": None}]}
    if "Take a photo" in asked:
        return ("submit_output", _sights(request)) if request.turns else ("take_photo", {})
    if word := re.search(r"The word is '(\w+)'", read):
        return "submit_output", {"word": word[1].upper() if "capitals" in asked else word[1]}
    if "locker" in asked:
        if not request.turns:
            return "find_tools", {"query": "locker"}
        wanted = {"name": "locker_word", "arguments": {"locker": 7}}
        return ("use_tool", wanted) if "use_tool" in request.tools else tuple(wanted.values())
    return "open_box", {"number": max(map(int, re.findall(r"Open box (\d)", read)), default=1216)}


def _sights(request: Request) -> dict[str, str]:
    mine, document, photo = (io.BytesIO(file.data) for file in request.files)
    first, second = (COLOURS[Image.open(each).convert("RGB").getpixel((0, 0))] for each in (mine, photo))
    word = PdfReader(document).pages[0].extract_text()
    return {"colour_of_picture": first, "word_in_document": word, "colour_of_photo": second}
