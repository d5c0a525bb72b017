#!/usr/bin/env bash
# Trains an example with one agent for each of its data files, and Mosquitto, all on this machine.
# Usage: run.sh EXAMPLE [RUN], after the example's prepare.py, with fedwatt on PATH.
set -euo pipefail
shopt -s nullglob
examples=$(realpath "$(dirname "$0")")
run=$(realpath -m "${2:-runs/$1}")
cd "$examples/$1"
[ -d data ] || { echo "run examples/$1/prepare.py first" >&2; exit 1; }
export FEDWATT_BROKER=mqtt://127.0.0.1:18830
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

schema=()
if [ -f data/test.csv ]; then
    fedwatt schema data/device-*.csv --label churn --out data/schema.toml
    schema=(--schema data/schema.toml)
fi
[ -d bundle ] || fedwatt export model.py:build --out bundle "${schema[@]}"
PATH=$PATH:/usr/sbin mosquitto -c ../mosquitto.conf 2>data/mosquitto.log &
for file in data/device-*.{npz,csv}; do
    name=$(basename "${file%.*}")
    fedwatt-agent run --id "$name" --data "$file" --state "data/state-$name" --threads 1 --require none 2>"data/$name.log" &
done
fedwatt serve task.toml --out "$run"
if [ -f data/test.csv ]; then
    fedwatt score "$run" data/test.csv --out data/scored.csv
else
    python ../check.py . "$run"
fi
