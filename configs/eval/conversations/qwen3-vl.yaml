# The limits and the layout with which the RTWI authors' code asks Qwen3-VL. The system prompt is ours.
# docs/prompts.md says how to put in theirs, and what else differs.
zoom_schema: qwen-agent  # needs pip install -e '.[qwen-agent]'
question_template: "Question: {question}\n"
options_template: "\nOptions:\n{options}\n"
min_pixels: 65536
max_pixels: 12845056
crop_min_pixels: 262144
crop_max_pixels: 12845056
max_turns: 10
max_turn_tokens: 4096
max_completion_length: 51200
