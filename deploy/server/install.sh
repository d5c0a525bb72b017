#!/usr/bin/env bash
# Installs or upgrades Mosquitto, the `fedwatt` command and its units on Debian or Ubuntu. It enables no unit.
source "$(dirname "$0")/layout.sh"

(($# == 0)) || die "usage: $0"
need_root
check_systemd
command -v mosquitto >/dev/null || apt_install mosquitto
prepare_python

# Export needs no GPU, and PyPI's build would bring several GB of CUDA.
torch=$(grep -m 1 -ow 'torch==[0-9.]*' "$deploy/../pyproject.toml")
index=${FEDWATT_TORCH_INDEX-https://download.pytorch.org/whl/cpu}
say "Installing $torch"
pip install --no-deps ${index:+--index-url "$index"} "$torch" ||
    die "found no $torch; name another index in FEDWATT_TORCH_INDEX, or leave that empty for pip's own"
install_fedwatt '[coordinator,export]'
link_program fedwatt "$programs"
link_program fedwatt-power "$programs"

# With this folder there, every user of the installation finds the page's third-party files in it.
mkdir -p "$venv/share/fedwatt/page"
if ! command -v npm >/dev/null || ! "$venv/bin/fedwatt" setup-page >&2; then
    say "The page for browsers may lack its files. If you need it, install npm and run: sudo fedwatt setup-page"
fi

make_user "$home"
install -d -m 700 -o "$user" -g "$user" "$home"
runuser -u "$user" -- install -d -m 700 "$home"/{tasks,farm,state}
install_unit "$deploy/server/fedwatt-broker.service"
install_unit "$deploy/server/fedwatt-coordinator@.service"
install_unit "$deploy/server/fedwatt-service.service"
if has_systemd; then
    systemctl try-restart fedwatt-broker.service fedwatt-service.service 'fedwatt-coordinator@*.service'
else
    say "systemd is not running, so the units cannot start here. The commands work without it."
fi
say "Installed. Next: fedwatt init --host NAME"
