"""What runs a model: it samples turns, and scores them for the update."""
