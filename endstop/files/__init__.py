"""Pictures and documents, on their way from a caller or a tool to the artifact store."""
