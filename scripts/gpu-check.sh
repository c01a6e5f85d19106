#!/usr/bin/env bash
# Runs the checks that need an NVIDIA GPU, on CUDA and on NVIDIA's OpenCL, in the folder that
# gpu-build.sh made. It goes on after a failure, and exits with 1 if there was any.
# Usage: ./gpu-check.sh [suite] [examples] [memory] [stress] [sanitizer] [bench]     (default: all)
# DEVICES narrows the devices, and RESULTS names the folder for the benchmark's JSON.
set -uo pipefail
cd "$(dirname "$0")" || exit
export OCL_ICD_FILENAMES=${OCL_ICD_FILENAMES:-libnvidia-opencl.so.1}
failed=()

# check SECONDS COMMAND...
check() {
    echo "== $PINFLOW_DEVICE: ${*:2}" >&2
    timeout "$@" || failed+=("$PINFLOW_DEVICE: ${*:2}")
}

suite() {
    check 120 tests/conformance --quiet --test-threads 4
    local alone=(nvidia::)
    [[ $PINFLOW_DEVICE == cuda ]] && alone+=(cuda)
    check 120 tests/conformance --ignored --nocapture --test-threads 1 "${alone[@]}"
}

examples() {
    for example in examples/*; do check 60 "$example"; done
    [[ $PINFLOW_DEVICE != cuda ]] || check 60 ./with-cudarc
}

memory() {
    check 180 tests/limits --quiet --include-ignored --skip two_pocl_devices
}

stress() {
    check 120 tests/conformance --ignored --nocapture sixteen_threads
}

sanitizer() {
    [[ $PINFLOW_DEVICE != cuda ]] ||
        check 600 compute-sanitizer --error-exitcode 1 tests/conformance --quiet --test-threads 4
}

bench() {
    check 300 ./pinflow bench --json >"${RESULTS:-.}/bench-$PINFLOW_DEVICE.json"
}

(($#)) || set -- suite examples memory stress sanitizer bench
for part; do
    [[ $part != check && $(type -t "$part") == function ]] || { echo "unknown part: $part" >&2 && exit 2; }
done
for PINFLOW_DEVICE in ${DEVICES:-cuda opencl}; do
    export PINFLOW_DEVICE
    # Another OpenCL runtime may be installed, and must not stand in for the card.
    if ! ./pinflow devices | grep "$PINFLOW_DEVICE:0.*NVIDIA"; then
        failed+=("$PINFLOW_DEVICE:0 is not an NVIDIA GPU")
        continue
    fi
    for part; do "$part"; done
done
((${#failed[@]} == 0)) || { printf 'FAILED %s\n' "${failed[@]}" && exit 1; }
echo "All checks passed."
