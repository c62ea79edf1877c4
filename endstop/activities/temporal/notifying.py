"""Giving each of a worker's receivers its courier. A function is called as all the user's code is."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib import import_module

from endstop.activities.usercode.running import RunningCode
from endstop.database import Database
from endstop.notifications import tries
from endstop.notifications.delivery import AT_ONCE, Courier
from endstop.notifications.notifier import Notifier
from endstop.notifications.receivers import Receiver, Webhook
from endstop.notifications.records import TYPES, Notification
from endstop.notifications.tries import Fault, Taken
from endstop.threads import LOADING


@asynccontextmanager
async def notifying(
    database: Database, task_queue: str, receivers: Mapping[str, Receiver], user_loop: asyncio.AbstractEventLoop
) -> AsyncIterator[Notifier]:
    with ExitStack() as posters:
        couriers = []
        for name, receiver in receivers.items():
            if isinstance(receiver, Webhook):
                await LOADING.run(partial(import_module, "endstop.notifications.posting"))
                from endstop.notifications.posting import Poster

                poster = await LOADING.run(partial(Poster, receiver, AT_ONCE))
                posters.callback(poster.close)
                couriers.append(Courier(database, task_queue, name, receiver.on, poster.send))
            else:
                couriers.append(Courier(database, task_queue, name, TYPES, partial(_call, receiver, name, user_loop)))
        notifier = Notifier(database, task_queue, couriers)
        async with notifier.running():
            yield notifier


async def _call(
    function: Callable[[Notification], object], name: str, user_loop: asyncio.AbstractEventLoop, taken: Taken
) -> Fault | None:
    try:
        call = RunningCode(partial(function, Notification.model_validate_json(taken.body)), name, user_loop)
        try:
            if not await call.wait(tries.TIMEOUT):
                return Fault("It didn't return in time.")
        finally:
            call.cancel()
        call.result()
    except Exception as error:  # Its message may quote the run, or a URL that is a secret.
        return Fault(f"It raised {type(error).__name__}.", error=error)
    return None
