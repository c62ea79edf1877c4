"""Stands in for the model when none is configured. It sees nothing, and knows the samples by their names."""

from endstop import Call, UserMessage
from endstop.models import ModelRequest
from endstop.testing import call

FIELDS = ("supplier", "number", "issued", "currency", "amounts", "total")
SAMPLES = {
    "brindlewick.png": ("Brindlewick Paper Ltd", "BP-1042", "2026-03-03", "GBP", ["185.00", "24.50"], "209.50"),
    "quillmoor.pdf": ("Quillmoor Freight GmbH", "2026/0077", "2026-03-11", "EUR", ["340.00", "27.20"], "367.20"),
    "tarnfield.png": ("Tarnfield Coffee Co.", "T-508", "2026-03-19", "USD", ["132.00", "9.75", "12.00"], "153.75"),
}


async def play(request: ModelRequest) -> list[str | Call]:
    task = request.messages[0]
    if isinstance(task, UserMessage) and task.files and (values := SAMPLES.get(task.files[0].name)):
        return [call("record", **dict(zip(FIELDS, values, strict=True)))]
    return [call("set_aside", reason="The script knows only the samples. Set an API key to have this one read.")]
