"""One agent over many inputs, into a results file that an interrupted batch resumes from."""

from endstop.batch.funds import StoppedByQuotaError
from endstop.batch.items import Item
from endstop.batch.reading import read_items
from endstop.batch.receipt import Receipt, Score
from endstop.batch.running import run_batch

__all__ = ["Item", "Receipt", "Score", "StoppedByQuotaError", "read_items", "run_batch"]
