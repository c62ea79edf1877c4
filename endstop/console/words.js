// What runs can be filtered by. A test holds these to the library's own lists.

export const STATES = ["running", "paused", "needs_approval", "needs_input", "waiting", "idle", "ended"];

export const ENDINGS = [
  "success",
  "schema_validation_failed",
  "ambiguous_tool_turn",
  "schema_not_called",
  "output_truncated",
  "refused",
  "max_llm_retries",
  "llm_permanent_error",
  "context_overflow",
  "max_llm_calls",
  "max_tokens",
  "max_cost",
  "max_duration",
  "quota_spent",
  "deadline",
  "cancelled",
  "terminated",
  "stuck",
  "tool_crashed",
  "rejected",
  "invalid_config",
  "internal_error",
];
