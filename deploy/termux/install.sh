#!/usr/bin/env bash
# Installs or upgrades the agent on an Android phone, under Termux.
source "$(dirname "$0")/layout.sh"
source "$deploy/agent.sh"

# The agent runs as the file's owner, and so reads it where it is.
place_file() { placed=$2; }
finish_placing() { :; }

parse_arguments "$@"
# Termux does not support partial upgrades: a new package may not load with the old libraries. Edited settings stay.
pkg upgrade -y -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold
# PyPI has no Android builds of the compiled libraries, so the venv sees Termux's.
pkg install -y python python-pip python-numpy python-lxml python-onnxruntime python-cryptography termux-api util-linux
make_venv "$(command -v python)" --system-site-packages
install_fedwatt
check_options
link_program fedwatt-agent "$PREFIX/bin"

install -d -m 700 "$home"
use_code
service stop
configure
# Termux:Boot may start a script without the shim that finds /usr/bin/env.
{ echo "#!$(command -v bash)" && tail -n +2 "$deploy/termux/service.sh"; } >"$venv/bin/fedwatt-service"
chmod 755 "$venv/bin/fedwatt-service"
link_program fedwatt-service "$PREFIX/bin"
mkdir -p "${boot%/*}"
printf '#!%s\nexec %q start\n' "$(command -v bash)" "$venv/bin/fedwatt-service" >"$boot"
chmod 700 "$boot"

run_doctor
"$boot"
say "The agent is running. Its log: $home/log"
say "To have it start at boot, install the Termux:Boot app and open it once."
