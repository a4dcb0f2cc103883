#!/usr/bin/env bash
# Starts a vLLM server that rtwi-train can sample from:  scripts/serve.sh MODEL [vLLM's options]
# Your options replace those in command.py. They open endpoints that no key guards, so the server listens on this
# machine alone unless you give --host. VLLM_PYTHON is the Python of vLLM's environment, if that is not the default one.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 MODEL [vLLM's options]" >&2; exit 2; }
exec python3 -I "$(dirname "$0")/../rtwi_train/backends/vllm/command.py" "$@"
