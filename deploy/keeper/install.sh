#!/usr/bin/env bash
# Installs or upgrades a mask keeper as a systemd service, and prints its address.
source "$(dirname "$0")/layout.sh"
source "$deploy/member.sh"

install_member --code "$@"
# This makes the key, if there is none yet.
shown=$(runuser -u "$user" -- "$venv/bin/fedwatt" keeper --state "$home/state" --identity "$identity" --show)
install_unit "$deploy/keeper/$unit"
start_service keeper || true
say "Its address, for privacy.keepers and for owners to pin:"
echo "$shown"
