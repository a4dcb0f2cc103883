"""Model families, loading, and forward passes over packed sequences."""
