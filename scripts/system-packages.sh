#!/usr/bin/env bash
# Install what scikit-sparse needs, or say that it cannot be done.
# OpenBLAS too: with the reference BLAS a large factorisation is three times slower.
set -uo pipefail

has() { command -v "$1" >/dev/null; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

if has apt-get; then
    packages=(libsuitesparse-dev libopenblas-dev build-essential python3-dev python3-venv)
    # Ask for a password only if something is missing.
    [ "$(dpkg -s "${packages[@]}" 2>/dev/null | grep -c 'ok installed')" = ${#packages[@]} ] && exit
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
elif has dnf; then
    as_root dnf install -y suitesparse-devel openblas-devel gcc-c++ python3-devel
elif has brew; then
    brew install suite-sparse
else
    false
fi || echo "Could not install SuiteSparse and OpenBLAS from the system's packages." >&2
