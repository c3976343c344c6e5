#!/usr/bin/env bash
# Create .venv with an editable sparselmm, on CHOLMOD where SuiteSparse can be installed.
# Usage, from the top of the checkout: scripts/setup.sh [PYTHON]
set -euo pipefail
python=${1:-python3}

has() { command -v "$1" >/dev/null; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# OpenBLAS too: with the reference BLAS a large factorisation is three times slower.
install_system_packages() {
    if has apt-get; then
        local packages=(libsuitesparse-dev libopenblas-dev build-essential python3-dev python3-venv)
        # Ask for a password only if something is missing.
        [ "$(dpkg -s "${packages[@]}" 2>/dev/null | grep -c 'ok installed')" = ${#packages[@]} ] && return
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
    elif has dnf; then
        as_root dnf install -y suitesparse-devel openblas-devel gcc-c++ python3-devel
    elif has brew; then
        export SUITESPARSE_INCLUDE_DIR="$(brew --prefix)/include/suitesparse" SUITESPARSE_LIBRARY_DIR="$(brew --prefix)/lib"
        brew install suite-sparse
    else
        return 1
    fi
}

install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable "$1"; }

install_system_packages || echo "Could not install SuiteSparse and OpenBLAS from the system's packages." >&2

if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        { echo "sparselmm needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
    "$python" -m venv .venv
fi
install ".[dev]"

# On its own, so that only this step may fail. Tried in any case: SuiteSparse may be there already.
install ".[cholmod]" >.venv/cholmod.log 2>&1 || cat >&2 <<'MESSAGE'
Could not build scikit-sparse (see .venv/cholmod.log), so going on with SuperLU, which gives the same results.
For CHOLMOD, install SuiteSparse's headers and a C++ compiler, then run: make -B setup
MESSAGE
