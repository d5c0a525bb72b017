#!/usr/bin/env bash
# Trains the FedAvg CNN on all of Fashion-MNIST, with four agents and Mosquitto on this machine.
# Needs Debian's mosquitto and dataset-fashion-mnist, and fedwatt on PATH. Usage: run.sh [RUN]
set -euo pipefail
run=$(realpath -m "${1:-runs/fashion-cnn}")
cd "$(dirname "$0")"
broker=mqtt://127.0.0.1:18830
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

python prepare.py --devices 4
[ -d bundle ] || fedwatt export model.py:build --out bundle

PATH=$PATH:/usr/sbin mosquitto -c mosquitto.conf 2>data/mosquitto.log &
for n in 1 2 3 4; do
    fedwatt-agent run --broker $broker --id "device-$n" --data "data/device-$n.npz" --state "data/state-$n" \
        --threads 1 2>"data/device-$n.log" &
done
fedwatt serve task.toml --out "$run" --broker $broker
echo "Accuracy in PyTorch: $(python check.py "$run")"
