"""Asking a provider to show reasoning that it would leave out, in a way that costs no call.

OpenAI refuses summaries to an organisation that it hasn't verified, a gateway may not know the field, and nothing says
so beforehand. The user never asked for it, so a refused request is sent again at once as the user wrote it. Providers
don't bill a refusal. If the second request is served, that account isn't asked again while the process lives.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from endstop.models.adapter import ModelError, ModelRequest, Stream
from endstop.models.assembler import Assembler
from endstop.models.errors import is_about_thinking
from endstop.records.data import digest

if TYPE_CHECKING:
    from endstop.models.sdk import SdkAdapter

NAMES_THE_FIELD = re.compile(r"reasoning|summar|thinking|adaptive|display", re.IGNORECASE)
MALFORMED = (400, 422)


class Accounts:
    """What a process has learnt of the accounts that it calls: whether each takes the request for reasoning."""

    def __init__(self) -> None:
        self._takes_it: dict[str, bool] = {}
        self._has_spare_files = False

    async def exchange(
        self, adapter: "SdkAdapter[Any]", client: Any, request: ModelRequest, stream: Stream
    ) -> Assembler:
        """Send the request, asking for reasoning if that is safe, and return the assembler that has read the reply."""

        async def send(assembler: Assembler) -> Assembler:
            await adapter.exchange(client, assembler.request, assembler)
            return assembler

        if not (fields := adapter.fields_for_reasoning(request)):
            return await send(adapter.assembler(request, stream))
        owner = [str(getattr(client, name, None)) for name in ("base_url", "organization", "api_key")]
        takes_it = self._takes_it.get(account := digest((owner, request.model)))
        # A request's files are let go once it has left, to bound a worker's memory. So only one at a time keeps them
        # for a second try, and others with files don't ask until the answer is known.
        needs_spare = bool(request.files) and takes_it is None
        if takes_it is False or (needs_spare and self._has_spare_files):
            return await send(adapter.assembler(request, stream))
        asking = adapter.assembler(_with_extra(request, fields), stream)
        can_send_again = needs_spare or not request.files
        if needs_spare:
            request, self._has_spare_files = replace(request, files=dict(request.files)), True
        try:
            await send(asking)
        except ModelError as error:
            has_begun = asking.meter.written or asking.meter.provider_calls or asking.usage.total_tokens
            if has_begun or not _may_be_for_asking(error, has_taken_it=bool(takes_it)):
                raise
            self._takes_it.pop(account, None)
            if not can_send_again:  # The account has changed its answer. The run's next try will keep its files.
                raise ModelError("transient", str(error), retry_after=0) from None
            plain = await send(adapter.assembler(request, stream))
            self._takes_it[account] = False
            return plain
        finally:
            if needs_spare:
                self._has_spare_files = False
        self._takes_it[account] = True
        return asking


def _may_be_for_asking(error: ModelError, *, has_taken_it: bool) -> bool:
    """A gateway may refuse a field in any words. So until an account has taken it, any bad request is suspect."""
    if error.kind in ("overflow", "config") or error.status == 429 or is_about_thinking(error):
        return False
    return bool(NAMES_THE_FIELD.search(str(error))) or (error.status in MALFORMED and not has_taken_it)


def _with_extra(request: ModelRequest, fields: Mapping[str, Any]) -> ModelRequest:
    settings = request.settings
    return replace(request, settings=settings.model_copy(update={"extra": {**settings.extra, **fields}}))
