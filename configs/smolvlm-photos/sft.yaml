# A trial run of SmolVLM-256M on a handful of your own questions with boxes, in minutes on a CPU.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
data: photos/questions.jsonl
output_dir: runs/smolvlm-photos/sft

system_prompt: Zoom in if needed. Answer in \boxed{}.
describe_tools: false
max_pixels: 65536
crop_min_pixels: 65536
crop_max_pixels: 65536
max_turns: 3
max_turn_tokens: 48

per_device_train_batch_size: 2
num_train_epochs: 10
learning_rate: 1.0e-3
warmup_steps: 2
activation_checkpointing: false
