"""A second site for the screens on money: a namespace of its own, with a database, and a receiver that can be told
to refuse. Its ledger has only what these tests spend."""

from contextlib import ExitStack, contextmanager

from endstop import Client, Webhook, Worker
from tests.console.agents import AGENTS
from tests.console.site import Site, wait
from tests.support.databases import new_namespace
from tests.support.receiver import SECRET, receiving


@contextmanager
def entered(manager):
    value = wait(manager.__aenter__())
    try:
        yield value
    finally:
        wait(manager.__aexit__(None, None, None))


class Served(Site):
    """The console for a client, with no server or worker of its own."""

    def __init__(self, client, stack):
        self.client, self._port, self._serving = client, 0, stack.enter_context(ExitStack())
        self.serve()


class Office(Served):
    def __init__(self, site, folder, stack):
        temporal = site.client.temporal
        address, namespace = temporal.service_client.config.target_host, wait(new_namespace(temporal))
        places = {"artifacts": str(folder / "artifacts"), "database": f"sqlite:///{folder / 'endstop.db'}"}
        client = wait(Client.connect(address, namespace=namespace, task_queue="office", **places))
        self.receiver = stack.enter_context(entered(receiving()))
        self._working = stack.enter_context(ExitStack())
        super().__init__(client, stack)
        self.work()

    def work(self):
        crm = Webhook(self.receiver.url, secret=SECRET, name="crm")
        self._working.enter_context(entered(Worker(self.client, AGENTS, notify=[crm], drain_timeout=0.1)))

    def stop_working(self):
        self._working.close()
