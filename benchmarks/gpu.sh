#!/usr/bin/env bash
# The GPU tests and benchmarks, with the active Python:  benchmarks/gpu.sh OUT [--data DATA] [--rows ROW...]
# It needs the package, pytest and hypothesis, and neither Ray nor a network.
set -euo pipefail
root=$(dirname "$(realpath "$0")")/..
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU.")'
visible=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*} # several would be given several workers, under Ray
failed=0
python -m pytest -q "$root/tests/training/test_devices.py" || failed=1
python "$root/benchmarks/speed" "$1" --rows steps batches generate "${@:2}"
exit $failed
