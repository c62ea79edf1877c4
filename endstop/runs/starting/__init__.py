"""Beginning a run, whoever asks for it. There is one path, in two halves.

1. A `NewRun` says what is to be started, and can't be made from bad arguments. `new_run.py` makes one from a caller's
   input and the options of `options.py`. `retry_fork.py` makes one from an earlier run or turn. Neither sends
   anything.
2. `Launcher` takes a `NewRun` to the server. If its id is in use, `ownership.py` decides whether the run that has it is
   the one that the caller means.

The client, `run_agent`, conversations, schedules, batches, the CLI and the HTTP API all go through both halves.
A workflow can't use a client, so `run_as_child` has only the first, and Temporal refuses any id that is in use.
"""
