"""Plain data, its files, and options. Nothing here loads torch."""
