"""What a provider says of a call beyond its four counts of tokens, for pricing it."""

from dataclasses import dataclass, field
from typing import Any

from endstop.records.findings import ProviderCall


@dataclass
class Meter:
    """An assembler fills it as events come. `usage` is the provider's own object, as far as it has been sent."""

    api: str
    usage: dict[str, Any] = field(default_factory=dict)
    # What picks among a model's prices, such as its service tier.
    tier: dict[str, str] = field(default_factory=dict)
    # What is billed by the use and isn't in `usage`, by the catalogue's names.
    uses: dict[str, int] = field(default_factory=dict)
    client: Any = None
    # Whether the request is known not to have left yet.
    is_unsent: bool = False
    events: int = 0
    # The characters of output so far, with thinking and tools' arguments.
    written: int = 0
    # What the provider has run by itself so far, and the bytes of the results, which the model has read too.
    provider_calls: tuple[ProviderCall, ...] = ()
    found: int = 0

    def note_tier(self, source: dict[str, Any]) -> None:
        self.tier |= {name: source[name] for name in ("service_tier", "speed") if isinstance(source.get(name), str)}

    @property
    def iterations(self) -> list[dict[str, Any]]:
        """The samplings that a Messages call was made of. Some are left out of its totals, or by another model."""
        listed = self.usage.get("iterations")
        return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
