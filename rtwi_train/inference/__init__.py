"""Using a model on real work: one question, a file of them, or a chat endpoint."""
