#!/usr/bin/env bash
# From labelled photographs to a paper's tables: our enhancer against OTE-GAN, OTT-GAN, CycleGAN and
# CLAHE, over seeds, submitted in one go:
#
#     [NAME=VALUE...] slurm/enhancer_table.sh PHOTOS LABELS OUT PROFILE [FLAG...]
#
# It submits 31 jobs, and each waits for those that make its inputs. Run it again after a failure,
# and it does only what is left. FLAGs, such as --account, go to every command.
set -euo pipefail
(($# >= 4)) || { sed -n '2,8s/^# \?//p' "$0" >&2; exit 2; }
photos=$1 labels=$2 out=$3 where=(--slurm "${@:4}")
: "${SIZE:=256}" "${SEEDS:=0 1 2}" "${METHODS:=ours ote-gan ott-gan cyclegan}" "${TASKS:=4}"
: "${DATASET:=}" "${GRADERS=quality dr_grade}"
read -ra methods <<<"$METHODS"
read -ra train_flags <<<"${TRAIN_FLAGS:-}"
read -ra grader_flags <<<"${GRADER_FLAGS:-}"
array=(--workers "$TASKS" "${where[@]}")

hpc-retina ingest "$photos" --labels "$labels" ${DATASET:+--dataset "$DATASET"} --size "$SIZE" \
  --out "$out/real" "${array[@]}"
hpc-retina degrade --data "$out/real" --where quality=good split=test --out "$out/degraded" \
  --workers 1 "${where[@]}"

graders=()
for target in $GRADERS; do
  hpc-retina train grader --data "$out/real" --target "$target" "${grader_flags[@]}" \
    --out "$out/graders/$target" "${where[@]}"
  graders+=("--${target%_grade}-grader" "$out/graders/$target")
done

runs=()
for method in "${methods[@]}"; do
  for seed in $SEEDS; do
    runs+=("$out/runs/$method-seed$seed")
    hpc-retina train enhancer --data "$out/real" --preset "${method/#ours/default}" --size "$SIZE" \
      --seed "$seed" "${train_flags[@]}" --out "${runs[-1]}" "${where[@]}"
  done
done

# Each table is one array job that enhances and assesses with every run. CLAHE is in every assessment.
rows=("${runs[@]}" --names "${methods[@]}" --baseline clahe)
hpc-retina compare "${rows[@]}" --data "$out/degraded" --reference "$out/real" \
  --out "$out/table-degraded" "${array[@]}"
hpc-retina compare "${rows[@]}" --data "$out/real" --where split=test "${graders[@]}" \
  --out "$out/table-real" "${array[@]}"
hpc-retina status "$out"
