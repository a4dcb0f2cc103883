#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and pytest. --quick leaves out mypy and the slow tests; other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
if [ "${1:-}" = --quick ]; then
  exec pytest -m "not slow" "${@:2}"
fi
mypy
pytest "$@"
