"""The steps that call a model: building the request, sending it, and reading the reply."""
