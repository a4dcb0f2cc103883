# The layout and the image sizes of DeepEyes' own evaluation, with the RTWI authors' turns and tokens. The words are ours.
# docs/prompts.md says how to put in DeepEyes', and what else differs.
question_template: "Question: {question}\n\nReason inside <think></think>. Then either zoom with <tool_call></tool_call>, or put the answer alone inside <answer></answer>."
options_template: "\nOptions: \n{options}\n"
after_results: "\nReason inside <think></think>. Then either zoom with <tool_call></tool_call>, or put the answer alone inside <answer></answer>."
min_pixels: 3136
max_pixels: 12845056
crop_min_pixels: 3136  # four tokens, so crops are not enlarged
crop_max_pixels: 12845056
max_turns: 10
max_turn_tokens: 4096
max_completion_length: 51200
