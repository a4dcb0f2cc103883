# For eight GPUs. Give judge_url and judge_model too, and install flash-linear-attention.
extends: ../base/visualprobe.yaml
model_name_or_path: Qwen/Qwen3.5-9B
output_dir: runs/qwen3.5-9b/visualprobe
thinking: false
