#!/usr/bin/env bash
# Installs the package and its development tools into .venv. Does nothing if that is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$({ pwd; cat pyproject.toml scripts/setup.sh; } | cksum)
[ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ] && exit 0

echo "Setting up .venv; the first time, this takes a few minutes and about 6 GB" >&2
"${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable ".[dev]"
echo "$wanted" > .venv/installed
