# Starting values for one GPU, with the language model in four bits. They have not run at full size.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
data: deepeyes-47k
output_dir: runs/qwen3-vl-8b-instruct/deepeyes-47k-qlora
judge_url: http://127.0.0.1:8100/v1 # the answers are free text: serve a judge here, or name yours
judge_model: Qwen/Qwen2.5-72B-Instruct

max_completion_length: 8192
max_turn_tokens: 2048

load_in_4bit: true
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 8 # 8 questions a step
rollout_batch_size: 8
max_tokens_per_pass: 8192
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
