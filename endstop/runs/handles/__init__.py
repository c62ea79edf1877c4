"""What a caller holds of a run or a conversation, and what it can do with that."""
