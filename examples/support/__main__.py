"""Serves the app on loopback, and prints a token for each of its users."""

import logging

import uvicorn

from support.accounts import SESSIONS
from support.app import OPERATOR_TOKEN, PORT, URL, app, log

logging.basicConfig(format="%(message)s")
log.setLevel(logging.INFO)

print(f"# Paste these into another terminal. The console is at {URL}/agents/, and takes a token to sign in.")
print(f"URL={URL}")
for token, user in SESSIONS.items():
    print(f"{user.tenant.upper()}_{user.name.upper()}={token}")
print(f"OPERATOR={OPERATOR_TOKEN}", flush=True)

# An open stream would otherwise hold up the shutdown for as long as it lasts.
uvicorn.run(app, host="127.0.0.1", port=PORT, access_log=False, timeout_graceful_shutdown=5)
