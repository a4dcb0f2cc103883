"""How each kind of model is talked to."""
