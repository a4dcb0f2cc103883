# Cold start of SmolVLM-256M on the built-in task, sized for two CPU cores. `photos` is a folder of your photographs.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
data: signs:split=train,count=1400,find=easy,backgrounds=photos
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
max_steps: 640
lora_r: 64
lora_alpha: 64
learning_rate: 4.0e-4
adam_beta2: 0.95 # forgets the large gradients of the first steps, when the call's syntax is learnt
lr_scheduler_type: warmup_stable_decay
warmup_steps: 10
lr_scheduler_kwargs: {num_decay_steps: 80}
bf16: true # twice as fast on a CPU that has bfloat16 instructions; set it to false on one without
activation_checkpointing: false
logging_steps: 20
save_steps: 100
