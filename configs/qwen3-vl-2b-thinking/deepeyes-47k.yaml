# For eight GPUs. Give judge_url and judge_model too.
extends: ../base/deepeyes-47k.yaml
model_name_or_path: Qwen/Qwen3-VL-2B-Thinking
output_dir: runs/qwen3-vl-2b-thinking/deepeyes-47k
max_completion_length: 16384
max_turn_tokens: 8192
