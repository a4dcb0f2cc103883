# Cold start of SmolVLM-256M on the built-in task, sized for two CPU cores. `photos` is a folder of your photographs.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
data: signs:split=train,count=1600,backgrounds=photos
output_dir: runs/smolvlm-signs/sft

# Saved with the adapter, so GRPO and evaluation inherit them.
system_prompt: Zoom in if needed. Answer in \boxed{}.
describe_tools: false
max_pixels: 65536 # 256 x 256: a tenth of the scene's side, and 16 tokens
crop_min_pixels: 65536 # the vision tower reads nothing at smaller sizes
crop_max_pixels: 65536
max_turns: 2
max_turn_tokens: 48

per_device_train_batch_size: 4
learning_rate: 5.0e-4
warmup_steps: 20
activation_checkpointing: false
logging_steps: 20
save_steps: 200
