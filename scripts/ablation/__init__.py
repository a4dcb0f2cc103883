"""Comparing rewards: each arm is trained from the same cold start with the same budget. See docs/ablation.md."""
