#!/usr/bin/env bash
# Starts a vLLM server that rtwi-train can sample from:  scripts/serve.sh MODEL [vLLM's options]
# VLLM_PYTHON is the Python of vLLM's own environment, whose `vllm` command is run. Later options replace those below.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 MODEL [vLLM's options]" >&2; exit 2; }

# These open endpoints that no key guards, so the server listens on this machine alone unless you give --host.
export VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
if [ -n "${VLLM_PYTHON:-}" ]; then
  python=$(command -v "$VLLM_PYTHON") || { echo "VLLM_PYTHON is $VLLM_PYTHON, which does not exist" >&2; exit 2; }
  PATH=$(dirname "$python"):$PATH
fi
unset VLLM_PYTHON
exec vllm serve "$1" --served-model-name "$1" \
  --host 127.0.0.1 --port 8000 --enable-scale-out --enable-prefix-caching \
  --logprobs-mode raw_logprobs --max-logprobs 21 --enable-lora --max-lora-rank 64 --max-model-len 65536 \
  --limit-mm-per-prompt '{"video": 0}' --mm-processor-kwargs '{"do_resize": false}' "${@:2}"
