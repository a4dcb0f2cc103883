# For one GPU, with the language model in four bits. Give judge_url and judge_model too.
extends: deepeyes-47k.yaml
output_dir: runs/qwen3-vl-8b-instruct/deepeyes-47k-qlora

load_in_4bit: true
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 8 # 8 questions a step
rollout_batch_size: 8
max_tokens_per_pass: 8192
