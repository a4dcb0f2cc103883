# The same tables for the Thinking model. Give --judge-url and --judge-model too.
extends: qwen3-vl-8b-instruct.yaml
model: Qwen/Qwen3-VL-8B-Thinking
out: runs/paper/qwen3-vl-8b-thinking
tau: 0.1
