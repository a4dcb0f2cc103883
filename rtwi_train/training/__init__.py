"""Cold-start SFT and GRPO, both on packed sequences."""
