"""Loading models, and talking to them in tokens."""
