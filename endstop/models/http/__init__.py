"""HTTP/1.1 for Endstop's own clients of a model, where no proxy stands between.

A streamed reply is hundreds of small chunks. The SDKs' usual transport takes each through a parser in Python and a
dozen layers of coroutines, which costs more than all the rest of a round. Here a chunk only passes llhttp, in C, and is
put aside. So the reader can come for many at once, and is still woken when the response ends.

The SDK and httpx go on doing all that is above the connection: addresses, keys, redirects and decompression.
"""
