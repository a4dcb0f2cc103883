#!/usr/bin/env bash
# Installs vLLM where rtwi-train looks for it. It pins other versions of torch, so it gets an environment of its own.
# Arguments go to pip.
set -euo pipefail
folder=$HOME/.local/share/rtwi-train/vllm
"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/python" -m pip install "vllm>=0.32,<0.36" "$@"
