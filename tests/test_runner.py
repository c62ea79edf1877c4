import asyncio
import sys

from tests.support.provider import call, hang, say

SCRIPT = """
import sys
from endstop import AgentConfig, run_agent_sync, tool

@tool
def send() -> None:
    print("sent", flush=True)

result = run_agent_sync(AgentConfig(name="mail", model="compat/local", tools=[send]), "Go.", id="mail-1")
print(result.parsed, result.usage.llm_calls)
"""


async def test_running_a_killed_script_again_resumes_its_run(client, provider):
    def launch():
        return asyncio.create_subprocess_exec(sys.executable, "-c", SCRIPT, stdout=asyncio.subprocess.PIPE)

    provider.script(call("send"), hang(), say("Done."))
    first = await launch()
    await provider.until(requests=2, timeout=90)
    first.kill()
    assert (await first.communicate())[0] == b"sent\n"
    assert (await (await launch()).communicate())[0] == b"Done. 3\n"
    assert [message.role for message in await client.get("mail-1").transcript()][-2:] == ["tool", "assistant"]
