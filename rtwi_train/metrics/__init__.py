"""Figures about traces, and tables of them."""
