#!/usr/bin/env bash
# Cold start, GRPO and evaluation of SmolVLM-256M on the built-in task.
# Run it in a folder that has photographs in ./photos; the results go to ./runs/smolvlm-signs.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
export PATH="$root/.venv/bin:$PATH"
runs=runs/smolvlm-signs

rtwi sft "$root/configs/smolvlm-signs/sft.yaml"
rtwi train "$root/configs/smolvlm-signs/grpo.yaml"
rtwi eval --adapter $runs/sft $runs/grpo --data signs:split=test,count=100,backgrounds=photos --budget 4 --out $runs/eval
