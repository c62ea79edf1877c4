// What went wrong, in the words of one who only wants an answer. None of it names a model, a budget or a server.

const TOO_MUCH = "That was too much to do in one go. Please ask for one thing at a time.";
const TOO_SLOW = "That took too long. Please try again.";

const OF_ENDINGS = {
  refused: "Sorry, the assistant can't help with that.",
  context_overflow: "That was more than the assistant can read at once. Please send less, or begin a new chat.",
  output_truncated: "The answer got too long. Please ask for a part of it.",
  max_llm_calls: TOO_MUCH,
  max_tokens: TOO_MUCH,
  max_cost: TOO_MUCH,
  max_duration: TOO_SLOW,
  deadline: TOO_SLOW,
  max_llm_retries: "The assistant is busy just now. Please try again in a moment.",
  quota_spent: "The assistant has reached its limit for now. Please try again later.",
};

const OF_STATUSES = {
  403: "You can't do that in this chat.",
  404: "This chat doesn't exist, or has been deleted.",
  409: "This chat can't take that now. It may be closed, or have too many messages waiting.",
  413: "That is too large to send. Please send fewer or smaller files.",
};

/** For a turn that ended in an error of this category. */
export function forEnding(category, isSetAside) {
  if (isSetAside && category !== "context_overflow")
    return "The assistant couldn't take that message. Please put it another way.";
  return OF_ENDINGS[category] ?? "Sorry, something went wrong on our side. Please try again.";
}

/** For a request that failed. A 422 is about what was sent, such as a damaged file, and the server says that best. */
export function forRequest({ status, message }) {
  if (status === 422 || status === undefined) return message;
  return OF_STATUSES[status] ?? "The assistant can't be reached just now.";
}
