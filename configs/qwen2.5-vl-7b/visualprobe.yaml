# For eight GPUs. Give judge_url and judge_model too.
extends: ../base/visualprobe.yaml
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
output_dir: runs/qwen2.5-vl-7b/visualprobe
