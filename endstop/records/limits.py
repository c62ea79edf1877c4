"""The sizes to which activities and clients keep, in bytes of JSON. The loop has its own, for each version."""

# Temporal refuses a payload of 2 MB. These leave room for a codec's base64.
PAYLOAD_LIMIT = 1_400_000
PROMPT_LIMIT = 1_000_000
ANSWER_LIMIT = 500_000
TEXT_LIMIT = 256_000
RESULT_LIMIT = 32_000
REASON_LIMIT = 4_000

# Of one file, and how many a message may have.
FILE_LIMIT = 50_000_000
MOST_FILES = 100

CHECKPOINT_LIMIT = 64_000
# What is kept of a tool's result for its `undo`.
VALUE_LIMIT = 256_000
# The characters in a wait's key or a message's id, and the seconds that a wait may last.
LONGEST_KEY = 200
LONGEST_WAIT = 365 * 86_400
