# shellcheck shell=bash disable=SC2034
user=fedwatt-aggregator
venv=/opt/fedwatt-aggregator
home=/var/lib/fedwatt-aggregator
unit=fedwatt-aggregator.service
source "$(dirname "$0")/../common.sh"
source "$deploy/systemd.sh"
