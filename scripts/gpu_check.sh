#!/usr/bin/env bash
# Checks accuracy, memory and speed on one GPU, offline, in under ten minutes:  scripts/gpu_check.sh [--tiny]
# It installs nothing. It uses PYTHON if that is set, else the project's .venv, else the active environment.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PATH="$root/.venv/bin:$PATH" HF_HUB_OFFLINE=1
exec "${PYTHON:-python3}" "$root/scripts/gpu_check.py" "$@"
