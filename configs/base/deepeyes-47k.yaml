# What the Qwen configs share. Starting values for eight GPUs; they have not run at full size.
# The answers are free text, so give judge_url and judge_model: a judge that runs on other GPUs than these.
data: deepeyes-47k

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
