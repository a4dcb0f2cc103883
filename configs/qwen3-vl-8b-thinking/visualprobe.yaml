# For eight GPUs. Give judge_url and judge_model too.
extends: ../base/visualprobe.yaml
model_name_or_path: Qwen/Qwen3-VL-8B-Thinking
output_dir: runs/qwen3-vl-8b-thinking/visualprobe
max_completion_length: 16384
max_turn_tokens: 8192
