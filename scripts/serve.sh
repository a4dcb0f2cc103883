#!/usr/bin/env bash
# Starts a vLLM server that rtwi-train can sample from:  scripts/serve.sh MODEL [vLLM's options]
# VLLM_PYTHON is the Python of vLLM's own environment. Later options replace those below.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 MODEL [vLLM's options]" >&2; exit 2; }

# These open endpoints that no key guards, so the server listens on this machine alone unless you give --host.
export VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
python=${VLLM_PYTHON:-python}
unset VLLM_PYTHON
exec "$python" -m vllm.entrypoints.openai.api_server --model "$1" --served-model-name "$1" \
  --host 127.0.0.1 --port 8000 --enable-scale-out --enable-prefix-caching \
  --logprobs-mode raw_logprobs --max-logprobs 21 --enable-lora --max-lora-rank 64 --max-model-len 65536 \
  --limit-mm-per-prompt '{"video": 0}' --mm-processor-kwargs '{"do_resize": false}' "${@:2}"
