#!/usr/bin/env bash
# Starts vLLM servers and the trainer on one node, and stops the servers when the trainer ends, or the reverse.
#   scripts/train_with_vllm.sh MODEL CONFIG [--key value ...]
# SERVER_GPUS and TRAINER_GPUS list the GPUs of each; every server GPU gets a server of its own.
# SERVER_OPTIONS go to scripts/serve.sh, and LAUNCH_OPTIONS to accelerate.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 MODEL CONFIG [--key value ...]" >&2; exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
IFS=, read -ra server_gpus <<< "${SERVER_GPUS:-0,1,2,3}"
IFS=, read -ra trainer_gpus <<< "${TRAINER_GPUS:-4,5,6,7}"
read -ra server_options <<< "${SERVER_OPTIONS:-}"
read -ra launch_options <<< "${LAUNCH_OPTIONS:-}"
port=${PORT:-8000} urls=() servers=() logs=()
trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT

for gpu in "${server_gpus[@]}"; do
  echo "Starting a server on GPU $gpu; its log is vllm-$port.log" >&2
  CUDA_VISIBLE_DEVICES=$gpu "$root/scripts/serve.sh" "$1" --port "$port" "${server_options[@]}" >> "vllm-$port.log" 2>&1 &
  servers+=($!) urls+=("http://127.0.0.1:$port") logs+=("vllm-$port.log")
  port=$((port + 1))
done

mode=$([ ${#trainer_gpus[@]} -gt 1 ] && echo ddp || echo one-gpu)
CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${trainer_gpus[*]}") accelerate launch \
  --config_file "$root/configs/accelerate/$mode.yaml" --num_processes ${#trainer_gpus[@]} "${launch_options[@]}" \
  "$root/recipes/grpo.py" --config "$2" --model_name_or_path "$1" --use_vllm \
  --vllm_server_base_url "$(IFS=,; echo "${urls[*]}")" --vllm_server_timeout 1200 "${@:3}" &
trainer=$!
# A single process's launcher does not pass SIGTERM on, so it goes to the launcher's children.
trap 'pkill -TERM -P "$trainer"' TERM INT
dead=
while kill -0 "$trainer" 2>/dev/null; do
  for index in "${!servers[@]}"; do
    if [ -z "$dead" ] && ! kill -0 "${servers[index]}" 2>/dev/null; then
      dead=${logs[index]}
      { echo "A vLLM server has died. $dead ends:"; tail -n 30 "$dead"; } >&2
      pkill -TERM -P "$trainer" || kill "$trainer" || true
    fi
  done
  sleep 0.5 || true
done
[ -z "$dead" ] || exit 1
wait "$trainer"
