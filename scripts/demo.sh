#!/usr/bin/env bash
# Sets up, then trains and evaluates a tiny model. Arguments go to `rtwi demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/rtwi" demo "$@"
