#!/usr/bin/env bash
# SmolVLM-256M on the built-in task: a cold start, then GRPO with gold answers, with none, and with majority labels.
# Run it in a folder that has photographs in ./photos; the results go to ./runs/smolvlm-signs.
# If it is stopped, the same command goes on.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
command -v rtwi > /dev/null || "$root/scripts/setup.sh"
export PATH="$PATH:$root/.venv/bin"
configs=$root/configs/smolvlm-signs runs=runs/smolvlm-signs

run() {  # NAME, then the command that trains it
    [ -f "$runs/$1/adapter_model.safetensors" ] || rtwi "${@:2}" --output_dir "$runs/$1" --resume_from_checkpoint auto
}
run sft sft "$configs/sft.yaml"
run gold train "$configs/grpo.yaml" --shaping none
run unlabelled train "$configs/unlabelled.yaml"
run majority train "$configs/unlabelled.yaml" --vote_method majority --zoom_reasoning_weight 0 --zoom_leap_weight 0
rtwi eval --adapter $runs/{sft,unlabelled,gold,majority} --out $runs/eval \
    --data signs:split=test,count=150,backgrounds=photos --budget 4 --dtype bfloat16
