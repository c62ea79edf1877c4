# The same as the local server's, in endstop/server/local.py.
system.enableActivityEagerExecution:
  - value: true
history.transferProcessorMaxPollRPS:
  - value: 2000
history.transferProcessorUpdateAckInterval:
  - value: "1s"
history.longPollExpirationInterval:
  - value: "45s"
frontend.enableServerVersionCheck:
  - value: false
matching.enableFairness:
  - value: true
