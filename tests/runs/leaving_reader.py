"""A process that leaves in the middle of a replay. Its arguments: the id of a run, and how to leave."""

import asyncio
import atexit
import signal
import sys
import threading
from contextlib import suppress

from temporalio.converter import DataConverter, PayloadCodec

from endstop import Client, SyncClient

replaying, exiting = threading.Event(), threading.Event()


class Stalling(PayloadCodec):
    async def encode(self, payloads):
        return list(payloads)

    async def decode(self, payloads):
        replaying.set()
        while not exiting.is_set():
            await asyncio.sleep(0.001)
        return list(payloads)


CONVERTER = DataConverter(payload_codec=Stalling())


def press_ctrl_c():
    replaying.wait()
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


async def main(id, how):
    client = await Client.connect(data_converter=CONVERTER)
    reading = asyncio.create_task(client.get(id).transcript())
    await asyncio.to_thread(replaying.wait)
    if how == "cancel":
        reading.cancel()
    if how != "return":
        with suppress(asyncio.CancelledError):
            await reading


if __name__ == "__main__":
    id, how = sys.argv[1:]
    atexit.register(exiting.set)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    if "ctrl-c" in how:
        threading.Thread(target=press_ctrl_c).start()
    with suppress(KeyboardInterrupt):
        if how == "sync ctrl-c":
            SyncClient.connect(data_converter=CONVERTER).get(id).transcript()
        else:
            asyncio.run(main(id, how))
    print("left during a replay" if replaying.is_set() else "left too early")
