#!/usr/bin/env bash
# Does a generator's output train a model? It trains on real images, on synthetic ones and on both,
# and scores each on the real test patients, in one table:
#
#     [NAME=VALUE...] slurm/usefulness.sh GENERATOR REAL OUT PROFILE [FLAG...]
#
# GENERATOR is a run, and REAL a set with the masks or labels. For a grader, set METHOD=grader and
# FLAGS="--target dr_grade". Each job waits for those that make its inputs. Run it again after a
# failure, and it does only what is left. FLAGs, such as --account, go to every command.
set -euo pipefail
(($# >= 4)) || { sed -n '2,9s/^# \?//p' "$0" >&2; exit 2; }
generator=$1 real=$2 out=$3 where=(--slurm "${@:4}")
: "${METHOD:=segmenter}" "${COUNT:=5000}" "${SEEDS:=0 1 2}"
[[ $METHOD != segmenter ]] || : "${FLAGS:=--masks vessels}"
read -ra flags <<<"${FLAGS:-}"

hpc-retina generate "$generator" --count "$COUNT" --out "$out/synthetic" "${where[@]}"

runs=()
train_on() { # train_on NAME SET...
  for seed in $SEEDS; do
    runs+=("$out/runs/$1-seed$seed")
    hpc-retina train "$METHOD" --data "${@:2}" --seed "$seed" "${flags[@]}" --out "${runs[-1]}" \
      "${where[@]}"
  done
}
train_on real "$real"
train_on synthetic "$out/synthetic"
train_on both "$real" "$out/synthetic"

hpc-retina compare "${runs[@]}" --data "$real" --where split=test --names real synthetic both \
  --baseline real --out "$out/table" "${where[@]}"
hpc-retina status "$out"
