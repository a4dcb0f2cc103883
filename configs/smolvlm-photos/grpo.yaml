# GRPO from the cold start of sft.yaml. The prompt and the limits come with the adapter.
adapter: runs/smolvlm-photos/sft
data: photos/questions.jsonl
output_dir: runs/smolvlm-photos/grpo

num_generations: 8
per_device_train_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
activation_checkpointing: false
logging_steps: 1
