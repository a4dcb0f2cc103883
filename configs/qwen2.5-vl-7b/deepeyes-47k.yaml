# Starting values for eight GPUs. They have not run at full size.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
data: deepeyes-47k
output_dir: runs/qwen2.5-vl-7b/deepeyes-47k
judge_url: http://127.0.0.1:8100/v1 # the answers are free text: serve a judge here, or name yours
judge_model: Qwen/Qwen2.5-72B-Instruct

max_completion_length: 8192
max_turn_tokens: 2048

num_generations: 16
per_device_train_batch_size: 64 # 32 questions a step on eight GPUs
lora_r: 32
lora_alpha: 64
learning_rate: 1.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
max_steps: 500

logging_steps: 1
save_steps: 25
eval_data: vstar
eval_steps: 100
