"""A tiny model that learns a built-in task on a CPU."""
