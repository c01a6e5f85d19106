#!/usr/bin/env bash
# Builds the examples and tests against an installed pinflow, and runs them on an NVIDIA GPU, on
# CUDA and on OpenCL. Needs nvcc, compute-sanitizer, CMake 3.24 and OpenCL's headers, but no cargo.
# It is the group `c` of scripts/gpu-check.sh.
# Usage: gpu-check.sh PREFIX
set -euo pipefail
prefix=$(realpath "${1:?usage: $0 PREFIX}")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
export OCL_ICD_FILENAMES=${OCL_ICD_FILENAMES:-libnvidia-opencl.so.1} PINFLOW_DEVICE=cuda

build() {
    cmake -S "$1" -B "$work/$1" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CUDA_COMPILER=nvcc \
        -DCMAKE_CUDA_ARCHITECTURES=native -DCMAKE_CUDA_FLAGS='-Werror all-warnings' \
        -DCMAKE_REQUIRE_FIND_PACKAGE_OpenCL=ON >/dev/null
    cmake --build "$work/$1" --parallel >/dev/null
}

build examples &
build tests
wait $!
for project in examples tests; do
    ctest --test-dir "$work/$project" --parallel 4 --timeout 60 --output-on-failure --no-tests=error
done
PINFLOW_DEVICE=opencl "$work/tests/c_api" >/dev/null
for example in {random_access,overwrite,projections,refill}_cuda; do
    timeout 60 compute-sanitizer --error-exitcode 1 --leak-check full "$work/examples/$example"
done
echo "All checks passed."
