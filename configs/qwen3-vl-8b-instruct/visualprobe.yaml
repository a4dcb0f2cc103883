# For eight GPUs. Give judge_url and judge_model too.
extends: ../base/visualprobe.yaml
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
output_dir: runs/qwen3-vl-8b-instruct/visualprobe
