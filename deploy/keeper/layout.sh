# shellcheck shell=bash disable=SC2034
user=fedwatt-keeper
venv=/opt/fedwatt-keeper
home=/var/lib/fedwatt-keeper
unit=fedwatt-keeper.service
source "$(dirname "$0")/../common.sh"
source "$deploy/systemd.sh"
