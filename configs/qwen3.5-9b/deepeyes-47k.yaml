# For eight GPUs. Give judge_url and judge_model too, and install flash-linear-attention.
extends: ../base/deepeyes-47k.yaml
model_name_or_path: Qwen/Qwen3.5-9B
output_dir: runs/qwen3.5-9b/deepeyes-47k
thinking: false
