"""What the browser visits: a real Temporal server, a worker and the HTTP API, mounted under a prefix."""

from contextlib import ExitStack

from fastapi import FastAPI

from endstop import Client, Worker, background
from endstop.api import Principal, create_app, serving
from endstop.server import LocalServer
from tests.api.harness import STAFF
from tests.console.agents import AGENTS, PLANS

TOKEN = "the-shared-token"
PEOPLE = {
    "Bearer lead-token": Principal("acme-lead", may=STAFF, labels={"tenant": "acme"}),
    "Bearer customer-token": Principal("cy", labels={"customer": "cy"}),
    "Bearer approver-token": Principal("dana", may=["read", "decide"], labels={"customer": "cy"}),
    "Bearer north-token": Principal("sam", may=STAFF, labels={"shop": "north"}),
    "Bearer south-token": Principal("sam", may=STAFF, labels={"shop": "south"}),
    "Bearer webhook-token": Principal("hook", may=["start"]),
    "Bearer viewer-token": Principal("viewer", may=["read"]),
}
TEMPORAL_UI = "http://127.0.0.1:8233"


def wait(work):
    """Playwright has this thread's loop, so the library runs on another."""
    return background.submit(work, thread="console-tests").result(60)


class Site:
    def __init__(self, folder, stack):
        wait((server := LocalServer(folder / "temporal", ui_port=0)).start())
        stack.callback(lambda: wait(server.kill()))
        self.client = wait(Client.connect(server.address, task_queue="console", artifacts=str(folder / "artifacts")))
        worker = Worker(self.client, AGENTS, heartbeat_timeout=30, drain_timeout=0.1, retry_span=0, wait_for_code=0)
        wait(worker.__aenter__())
        stack.callback(lambda: wait(worker.__aexit__(None, None, None)))
        self._port, self._serving = 0, stack.enter_context(ExitStack())
        self.serve()

    def serve(self):
        self.api = create_app(
            self.client,
            token=TOKEN,
            auth=lambda request: PEOPLE.get(request.headers.get("authorization")),
            agents=[agent.name for agent in AGENTS],
            temporal_ui=TEMPORAL_UI,
        )
        (app := FastAPI()).mount("/ops", self.api)
        app.state.service = self.api.state.service
        listener = self._serving.enter_context(serving.listen("127.0.0.1", self._port))
        self._port, self.url = listener.getsockname()[1], f"{serving.url_of(listener)}/ops/"
        self._serving.enter_context(serving.served(app, listener))

    def stop_serving(self):
        self._serving.close()

    @property
    def open_streams(self):
        return self.api.state.service.streams.count

    def start(self, id, *plan, agent="desk", input=None, **options):
        PLANS[input := input or f"Handle {id}."] = plan
        return wait(self.client.start(agent, input, id=id, **options))

    def events(self, id, type):
        async def read():
            return [event async for event in self.client.get(id).events(follow=False) if event.type == type]

        return wait(read())
