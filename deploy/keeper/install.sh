#!/usr/bin/env bash
# Installs or upgrades a mask keeper as a systemd service, and prints its address.
source "$(dirname "$0")/layout.sh"
source "$deploy/agent.sh" # a keeper is enrolled as an agent is

usage="usage: $0 --code CODE
CODE is from 'fedwatt enroll NAME --code'. With no arguments, it upgrades an installed keeper."
identity=$enrolled_identity code="" options=()
if [[ ${1-} == --code && ${2-} ]]; then
    code=${*:2} # a code that was wrapped arrives as several words
elif (($#)); then
    die "$usage"
fi
need_root
[[ $code || -f $identity ]] || die "$usage"
check_systemd
prepare_python
install_fedwatt '[coordinator]'

make_user "$home/state"
install -d -m 750 -g "$user" "$home"
install -d -m 700 -o "$user" -g "$user" "$home/state"
cd "$home"
use_code runuser -u "$user" --
# This makes the key, if there is none yet.
shown=$(runuser -u "$user" -- "$venv/bin/fedwatt" keeper --state "$home/state" --identity "$identity" --show)
install_unit "$deploy/keeper/$unit"
start_service keeper || true
say "Its address, for privacy.keepers and for owners to pin:"
echo "$shown"
