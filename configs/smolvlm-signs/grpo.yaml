# GRPO from the cold start of sft.yaml, on other scenes. The prompt and the limits come with the adapter.
adapter: runs/smolvlm-signs/sft
data: signs:split=train,seed=1,count=240,backgrounds=photos
output_dir: runs/smolvlm-signs/grpo

num_generations: 8
per_device_train_batch_size: 32 # 4 questions a step, so 60 steps
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_steps: 5
bf16: true
activation_checkpointing: false
max_tokens_per_pass: 2048
logging_steps: 5
save_steps: 20
trace_steps: 10
