#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and pytest. --quick leaves out mypy and the slow tests; other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

# Two workers of one thread each: tiny models gain nothing from more threads.
export OMP_NUM_THREADS=1
pytest=(pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder)

ruff check .
ruff format --check .
if [ "${1:-}" = --quick ]; then
  exec "${pytest[@]}" -m "not slow" "${@:2}"
fi
mypy
"${pytest[@]}" "$@"
