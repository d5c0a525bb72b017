# shellcheck shell=bash disable=SC2034
user=fedwatt
venv=/opt/fedwatt
home=/var/lib/fedwatt
source "$(dirname "$0")/../common.sh"
source "$deploy/systemd.sh"
