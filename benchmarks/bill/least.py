"""The least that some requests could cost, for a caller who knew the future and could put a marker anywhere."""

from collections import Counter
from collections.abc import Sequence

from tests.support.provider_caches import LIFETIMES, SMALLEST, pieces, rates_of
from tests.support.provider_requests import Request


def least(requests: Sequence[Request]) -> float:
    """It ignores the requests' own markers, and the limits on writes and on looking back.

    A piece that several requests share, with all that is before it, is written once and then read. Any other is plain.
    """
    rates, (_, multiple) = rates_of(requests[0]), LIFETIMES["5m"]
    all_pieces = [pieces(request) for request in requests]
    uses = Counter(piece.key for each in all_pieces for piece in each)
    seen: set[bytes] = set()
    dollars = 0.0
    for each in all_pieces:
        read = max((piece.total for piece in each if piece.key in seen and piece.total >= SMALLEST), default=0)
        shared = max((piece.total for piece in each if uses[piece.key] > 1 and piece.total >= SMALLEST), default=0)
        dollars += read * rates.read + ((shared - read) * multiple + each[-1].total - shared) * rates.plain
        seen.update(piece.key for piece in each)
    return dollars / 1e6
