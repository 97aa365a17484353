#!/usr/bin/env bash
# Makes the figures of docs/figures.md:  benchmarks/figures.sh FUNDUS_DATA OUT [STAGE...]
# Repeating it does only what is left. Each command uses one core, so that times are comparable.
set -euo pipefail
export OMP_NUM_THREADS=1
data=$(realpath "$1") here=$(dirname "$(realpath "$0")")
mkdir -p "$2" && cd "$2" && shift 2
tables=("$data"/eyepacs/labels/Label_EyeQ_*.csv)

sets() {
  for size in 64 128; do
    hpc-retina ingest "$data/eyepacs_200px" --labels "${tables[@]}" --size $size --out "eyeq$size"
  done
  for name in idrid drive; do
    hpc-retina ingest "$data/$name" --dataset $name --size 512 --out "$name"
  done
}

enhancement() {
  printf 'listed_only = true\n[[part]]\nlabels = "Label_EyeQ_*"\n' >eyeq.toml
  hpc-retina ingest "$data/eyepacs" "$data/eyepacs_200px" --dataset ./eyeq.toml --no-split-by-folder --size 256 --out eyeq
  hpc-retina ingest "$data/odir/images" --labels "$data/odir/labels.csv" --size 256 --out odir
  hpc-retina train enhancer --preset cpu --images 7200 --validations 1 --validation-images 32 --data eyeq --out enhancer
  hpc-retina train grader --preset cpu --data eyeq --out eyeq-quality
  hpc-retina train grader --preset cpu --target dr_grade --size 224 --data odir --out dr-grader
  python "$here/enhancement.py" . fidelity spots new_lesions lesions reflections vessels quality dr speed \
    --runs enhancer builtin:enhancer --jpegs "$data"/originals/{IDRiD_01.jpg,31_left.jpeg}
}

grading() {
  hpc-retina train grader --preset cpu --data eyeq128 --out quality
  hpc-retina grade quality --data eyeq128 --where split=test --out quality-results
}

precision() { # each run's run.json has its validation measures
  for kind in float32 bfloat16; do
    hpc-retina train enhancer --preset cpu --size 64 --images 6000 --seed 1 --precision $kind --data eyeq64 --out enhancer-$kind
    hpc-retina train gan --preset cpu --images 16000 --validations 1 --precision $kind --where quality=good,usable --data eyeq64 --out gan-$kind
  done
}

draw() { # draw NAME METHOD TRAIN_FLAGS...
  hpc-retina train "${@:2}" --data eyeq64 --where quality=good,usable --out "$1-run"
  hpc-retina generate "$1-run" --count 1000 --out "$1"
}

synthesis() { # each baseline's --images fill the time that the cpu preset takes
  draw gan gan --preset cpu
  draw kaplan-gan gan --preset kaplan --images 40000
  draw vae vae --preset cpu
  draw kaplan-vae vae --preset kaplan --images 170000
  hpc-retina assess gan kaplan-gan vae kaplan-vae --reference eyeq64 --sample 300 --out synthesis-results
}

vessel_gan() {
  hpc-retina ingest "$data/odir" --dataset odir --size 256 --out odir256
  hpc-retina train vessel-gan --preset cpu --data odir256 --out eyes-run
  hpc-retina generate eyes-run --count 384 --out eyes
  hpc-retina assess eyes --reference odir256 --where split=test --out eyes-results
  hpc-retina train segmenter --preset cpu --images 9600 --masks vessels --data eyes --out eyes-segmenter
  hpc-retina train vessel-gan --init eyes-run --condition dr_grade --images 9600 --data odir256 --out graded-run
  hpc-retina generate graded-run --count 128 --mix 0=4 2=3 3=1 --out graded
}

controls() {
  python "$here/controls.py" eyeq64 gan-run drive
  hpc-retina assess blurred shuffled collapsed --reference eyeq64 --where quality=good,usable --sample 300 --out controls-results
}

classes() {
  hpc-retina train gan --preset cpu --condition quality --images 40000 --data eyeq64 --out classes-run
  hpc-retina generate classes-run --count 900 --mix equal --out classes
  grader=(hpc-retina train grader --preset cpu --size 64)
  "${grader[@]}" --data eyeq64 --out on-real
  "${grader[@]}" --data classes --out on-synthetic
  "${grader[@]}" --data eyeq64 classes --out on-both
  hpc-retina grade on-real --data classes --out classes-results
  for run in on-real on-synthetic on-both; do
    hpc-retina grade $run --data eyeq64 --where split=test --out "$run-results"
  done
}

for stage in ${@:-sets enhancement grading precision synthesis vessel_gan controls classes}; do "$stage"; done
