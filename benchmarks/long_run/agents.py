"""The workload's agent for a run that loses its worker: a page that was being read is read again."""

from benchmarks.support import agents
from benchmarks.support.workload import read_page
from endstop import tool

READER = agents.READER.with_(name="rereader", tools=[tool(idempotent=True)(read_page)])
AGENTS = [READER]
