"""Tool calls from the pieces of a Chat Completions stream, however a server numbers and splits them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from endstop.models.assembler import Json, as_json_text


@dataclass
class Draft:
    """A call that is still arriving."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)
    # The previous call at this index, if this one may be a repeat of it.
    echoes: "Draft | None" = None

    @property
    def arguments(self) -> str:
        joined = "".join(self.pieces)
        if len(self.pieces) < 2 or is_object(joined):
            return joined
        first, *_, last = self.pieces
        if first.strip() == "{}":  # A placeholder came before the real arguments, whole or not.
            return joined[len(first) :]
        before = joined[: -len(last)]
        resent = last == before or all(map(str.startswith, self.pieces[1:], self.pieces))
        return last if resent and is_object(last) else joined

    @property
    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and is_object(self.arguments)


def is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict)
    except (ValueError, RecursionError):
        return False


class Drafts:
    """In the specification, `index` tells calls apart. In practice it may be missing, constant or ever rising."""

    def __init__(self, tools: Collection[str]) -> None:
        self.tools = tools
        self.drafts: list[Draft] = []
        self.at: dict[Any, Draft] = {}

    def add(self, piece: Json) -> int:
        """The length of the arguments that it brought."""
        function = piece.get("function") or {}
        index, id_, name = piece.get("index"), str(piece.get("id") or ""), function.get("name") or ""
        arguments = as_json_text(function.get("arguments"))
        if not (id_ or name or arguments or piece.get("extra_content")):
            return 0
        draft = self.continued(index, id_, name)
        if draft is None or (name and self.starts_another(draft, id_, name)):
            same = draft is not None and name == draft.name and id_ in ("", draft.id)
            self.drafts.append(draft := Draft(echoes=draft if same else None))
        self.at[index] = draft
        draft.id = draft.id or id_
        draft.name = name if name.startswith(draft.name) else draft.name + name
        draft.pieces += [arguments] if arguments else []
        if piece.get("extra_content"):  # Gemini's signature of its thinking.
            draft.fields["extra_content"] = piece["extra_content"]
        return len(arguments)

    def continued(self, index: Any, id_: str, name: str) -> Draft | None:
        """The call that a piece adds to, unless its name says otherwise."""
        current = self.at.get(index)
        if current and id_ in ("", current.id):
            return current
        if not self.drafts or (name and current is None):
            return None
        if id_ and not name:
            return next((draft for draft in reversed(self.drafts) if draft.id == id_), None) or (
                current if current and not current.is_whole else None
            )
        return current or self.drafts[-1]

    def starts_another(self, draft: Draft, id_: str, name: str) -> bool:
        if not draft.name:
            return False
        if draft.is_whole or (id_ and draft.id and id_ != draft.id):
            return True
        # A different name is the rest of this one only while nothing else has come.
        return name != draft.name and (bool(draft.pieces) or (draft.name in self.tools and name in self.tools))

    def finished(self) -> list[Draft]:
        calls: list[Draft] = []
        for draft in self.drafts:
            first = draft.echoes
            if first is None:
                calls.append(draft)
            elif draft.id and first.arguments.strip() == "{}":
                first.pieces = draft.pieces or first.pieces
            # Two whole calls with no id are two, even if they are alike.
            elif draft.pieces and not (draft.id and draft.arguments == first.arguments):
                calls.append(draft)
        return calls
