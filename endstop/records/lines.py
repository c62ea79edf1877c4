"""JSON that stays on one line, for event streams and JSON Lines."""

# JSON lets these stand unescaped in a string, but `str.splitlines`, httpx and others end a line at them.
LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}


def on_one_line(json: str) -> str:
    """The same JSON, which no reader of lines will split."""
    for character, escape in LINE_BREAKS.items():
        json = json.replace(character, escape)
    return json
