#!/usr/bin/env bash
# Builds the kernels for 64-bit Arm, and tests them under qemu. That shows results, and not speed.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$PWD/build/arm

[ -d "$out/python" ] ||
  micromamba create -q -y -p "$out/python" --platform linux-aarch64 -c conda-forge python=3.11
[ -d "$out/site" ] ||
  "$PYTHON" -m pip install -q --target "$out/site" --python-version 3.11 --only-binary=:all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 jax pytest hypothesis chex
CXX=aarch64-linux-gnu-g++ "$PYTHON" -m pip install -q --no-deps --upgrade --target "$out/kernels" . \
  -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
  -C build-dir="$out/cmake"

emulated() {
  PYTHONPATH=$out/kernels:$out/site \
    qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/python/bin/python3.11" "$@"
}
emulated -m jsegment | grep '^cpu: native'
emulated -m pytest -q -p no:cacheprovider tests/backends/routes "$@"
