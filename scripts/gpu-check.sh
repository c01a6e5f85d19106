#!/usr/bin/env bash
# Runs the whole suite on an NVIDIA GPU, on CUDA and on NVIDIA's OpenCL. It prints one line for each
# group of tests, goes on after a failure, and exits with 1 if any group failed.
#
# Usage: scripts/gpu-check.sh ARCHIVE LOG-FOLDER [GROUP...]
#
#   ARCHIVE      What scripts/gpu-build.sh made from the same commit as this checkout.
#   GROUP        A group's name as it is printed, or a pattern such as 'python*'. The default is all
#                but the slow cuda-stress, opencl-stress and cuda-sanitizer.
#   TIME_LIMIT   The seconds after which every group that has not ended fails (default: 300).
#
# It is laid out for 16 cores. It needs nvcc, compute-sanitizer, CMake 3.24 and OpenCL's headers,
# and a python3 with pytest, pytest-xdist, PyTorch, CuPy and JAX. A Python test is skipped if a
# further library that it uses is missing.
set -uo pipefail
usage="usage: $0 ARCHIVE LOG-FOLDER [GROUP...]"
archive=$(realpath -e "${1:?$usage}") || exit 2
logs=$(realpath -m "${2:?$usage}")
patterns=("${@:3}")
time_limit=${TIME_LIMIT:-300}
cd "$(dirname "$0")/.." || exit 2

built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT
tar -xf "$archive" -C "$built" && mkdir -p "$logs" && : >"$logs/results" || exit 2
tests=$built/tests
python_tests=crates/pinflow-python/tests
export CARGO_BIN_EXE_pinflow=$built/bin/pinflow
export OCL_ICD_FILENAMES=${OCL_ICD_FILENAMES:-libnvidia-opencl.so.1}
export PYTHONPATH=$built/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# Otherwise each of the programs that run side by side starts a thread for every core.
export OMP_NUM_THREADS=2 RUST_TEST_THREADS=3

# Another OpenCL runtime may be installed, and must not be tested in place of the card.
devices=$("$built/bin/pinflow" devices)
for device in cuda opencl; do
    grep "$device:0.*NVIDIA" <<<"$devices" || { echo "$device:0 is not an NVIDIA GPU" >&2 && exit 1; }
done

is_named() {
    local pattern
    for pattern in "${patterns[@]}"; do
        # shellcheck disable=SC2053 # The right side is meant as a pattern.
        [[ $1 == $pattern ]] && return
    done
    false
}

# group NAME COMMAND...
# Runs the command until $deadline: on OpenCL if the name starts with opencl-, and otherwise on CUDA.
group() {
    local name=$1 log=$logs/$1.log started=$SECONDS device=cuda result=ok
    shift
    ((${#patterns[@]} == 0)) || is_named "$name" || return 0
    [[ $name != opencl-* ]] || device=opencl
    if ((started >= deadline)); then
        echo "no time was left to start it" >"$log"
        result=FAILED
    else
        PINFLOW_DEVICE=$device timeout --kill-after 5 $((deadline - started)) "$@" >"$log" 2>&1 </dev/null
        case $? in
        # A Rust test program also succeeds if its filter matches no test.
        0) ! grep -q '^test result: ok. 0 passed' "$log" || result=FAILED ;;
        124) result=TIMEOUT ;;
        *) result=FAILED ;;
        esac
    fi
    printf '%-7s %-20s %3d to %3d s  %s\n' $result "$name" $started $SECONDS \
        "$(grep . "$log" | tail -n 1 | sed 's/^test result: //; s/; 0 measured.*//' | cut -c 1-90)" |
        tee -a "$logs/results"
}

# rust DEVICE PROGRAM [TEST-ARGUMENT...]
rust() { group "$1-$2" "$tests/$2" "${@:3}"; }

# The Rust checks other than conformance, one after another.
smaller_checks() {
    local device=$1 program
    for program in ct ops; do rust "$device" $program; done
    rust "$device" unit kernels::
    group "$device-command" python3 scripts/gpu-check-cli.py "$built/bin/pinflow" "$device"
    # shellcheck disable=SC2016 # The inner shell expands it.
    group "$device-examples" bash -ec 'for example; do "$example"; done' - "$built"/examples/*
}

pytest=(python3 -m pytest --quiet --tb short -o "cache_dir=$built/cache" --durations 10)
# These start their own processes on the CPU, and take the longest.
trainers='lightning_trains or face_s_trainer'
# These time the GPU, or watch its memory.
python_alone=("$python_tests"/test_{wire,cuda,cuda_ownership}.py)

deadline=$time_limit
group python-trainers "${pytest[@]}" -n 2 $python_tests/test_resume.py -k "$trainers" &

# First the groups that can share the GPU. They leave time for those that cannot.
deadline=$((time_limit * 3 / 4))
(
    # Installing needs cargo and the network: scripts/check-packages.sh covers it.
    group python "${pytest[@]}" -n 9 --dist worksteal $python_tests -m 'not install' \
        -k "not ($trainers)" "${python_alone[@]/#/--ignore=}" &
    rust opencl conformance --test-threads 5 &
    {
        smaller_checks opencl
        group opencl-backend "$tests/unit" --test-threads 1 --ignored backend::opencl::tests
    } &
    {
        rust cuda conformance
        smaller_checks cuda
        group cuda-cudarc "$built/bin/with-cudarc"
        for program in formats diagnosis faults; do rust cuda $program; done
    } &
    rust cuda cli &
    {
        group c crates/pinflow-c/tests/gpu-check.sh "$built/prefix"
        for device in cuda opencl; do
            rust $device limits --include-ignored --skip two_pocl_devices
        done
    } &
    wait
)

# Then those that need the GPU to themselves.
deadline=$time_limit
ignored=("$tests/conformance" --ignored --nocapture --test-threads 1)
group cuda-alone "${ignored[@]}" nvidia:: cuda
group opencl-alone "${ignored[@]}" nvidia::
group python-alone "${pytest[@]}" "${python_alone[@]}"
if ((${#patterns[@]})); then
    for device in cuda opencl; do group $device-stress "${ignored[@]}" sixteen_threads; done
    group cuda-sanitizer compute-sanitizer --error-exitcode 1 "$tests/conformance" --test-threads 4
fi
wait

ran=$(wc -l <"$logs/results")
passed=$(grep -c ^ok "$logs/results")
echo "$passed of $ran groups passed in $SECONDS s. The logs are in $logs."
((ran > 0 && passed == ran))
