#!/usr/bin/env bash
# Create .venv with an editable sparselmm, on CHOLMOD where SuiteSparse can be installed.
# Usage, from the top of the checkout: scripts/setup.sh [PYTHON]
set -euo pipefail
python=${1:-python3}

install() { .venv/bin/uv pip install --quiet --python .venv --editable "$1"; }

# uv leaves bytecode to the first import. Where Python may not store it, every import would compile anew.
if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then
    export UV_COMPILE_BYTECODE=1
fi

scripts/system-packages.sh
if prefix=$(brew --prefix 2>/dev/null); then
    export SUITESPARSE_INCLUDE_DIR="$prefix/include/suitesparse" SUITESPARSE_LIBRARY_DIR="$prefix/lib"
fi

if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        { echo "sparselmm needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
    "$python" -m venv .venv
fi
echo "Installing into .venv, which takes a minute or two."
if [ ! -x .venv/bin/uv ]; then
    .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
fi
install ".[dev]"

# On its own, so that only this step may fail. Tried in any case: SuiteSparse may be there already.
install ".[cholmod]" >.venv/cholmod.log 2>&1 || cat >&2 <<'MESSAGE'
Could not build scikit-sparse (see .venv/cholmod.log), so going on with SuperLU, which gives the same results.
For CHOLMOD, install SuiteSparse's headers and a C++ compiler, then run: make -B setup
MESSAGE
