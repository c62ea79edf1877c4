"""`python -m research "A question"`, from the examples folder."""

import sys

from endstop import run_agent_sync

from research import lead

question = " ".join(sys.argv[1:]).strip() or "Why did checkout fail, and which fixes are still open?"
result = run_agent_sync(lead, question)
if result.error:
    sys.exit(f"{result.error.category}: {result.error.message}")
print(result.unwrap().model_dump_json(indent=2))
usage = result.usage
print(f"With the readers': {usage.llm_calls} model calls, {usage.total_tokens:,} tokens.", file=sys.stderr)
