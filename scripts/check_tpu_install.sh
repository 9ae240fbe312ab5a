#!/usr/bin/env bash
# Checks the TPU versions in a fresh environment, on a folder of photos sorted by class:
#   scripts/check_tpu_install.sh PHOTOS
# A small ResNet with NLConv and NLPool trains, resumes, is evaluated, predicts and is exported.
# It runs on the CPU, without libtpu. On a TPU VM, ON_TPU=1 runs it on the TPU.
set -euo pipefail
if [ $# -ne 1 ] || [ ! -d "$1" ]; then
  echo "usage: $0 PHOTOS" >&2
  exit 2
fi
photos=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ -z "${ON_TPU:-}" ]; then export WITHOUT_LIBTPU=1; fi
VENV=$work/venv "$(dirname "$0")/install_tpu.sh" tensorflow
PATH=$work/venv/bin:$PATH
cd "$work"

train() {
  nlnet train --config=classify --workdir=run --config.data.path="$photos" \
    --config.model.nlconv=True --config.model.nlpool=True --config.model.width=8 \
    --config.data.image_size=96 --config.train.batch_size=16 --config.train.log_steps=1 \
    --config.train.steps="$1"
}

train 4
cp run/metrics.jsonl first_start.jsonl
train 8
nlnet eval --workdir=run | tail -n 1 >scores.json
nlnet predict --workdir=run --input="$photos" --out=predictions
nlnet export --workdir=run --out=exported

TF_CPP_MIN_LOG_LEVEL=2 python - "$photos" <<'PYTHON'
import csv, importlib.metadata, json, pathlib, sys

import tensorflow as tf
import tensorflow_datasets as tfds

assert tfds.features, "TFDS imports as an empty module beside a protobuf that does not suit it"

before, after = (pathlib.Path(name).read_text() for name in ("first_start.jsonl", "run/metrics.jsonl"))
assert after.startswith(before), "the second start did not resume"
assert json.loads(after.splitlines()[-1])["step"] == 8

scores = json.loads(pathlib.Path("scores.json").read_text())
assert scores["step"] == 8 and 0 <= scores["top1"] <= 1, scores

rows = list(csv.DictReader(open("predictions/predictions.csv", encoding="utf-8")))
rows = rows[:: max(len(rows) // 20, 1)]
serve = tf.saved_model.load("exported").signatures["serving_bytes"]
for row in rows:
    outputs = serve(tf.constant([pathlib.Path(sys.argv[1], row["file"]).read_bytes()]))
    served = float(outputs["probabilities"][0, int(row["class_id"])])
    assert abs(served - float(row["probability"])) < 1e-3, (row, served)

version = importlib.metadata.version("tensorflow-tpu")
print(f"tensorflow-tpu {version} works: the SavedModel agrees with predict on {len(rows)} photos.")
PYTHON
