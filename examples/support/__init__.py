"""A support service for many tenants, in a FastAPI app of your own. README.md leads through it."""
