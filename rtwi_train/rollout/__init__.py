"""Sampling multi-turn traces: the one loop behind training and evaluation."""
