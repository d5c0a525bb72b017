# shellcheck shell=bash disable=SC2034
user=fedwatt-agent
venv=/opt/fedwatt-agent
home=/var/lib/fedwatt-agent
unit=fedwatt-agent.service
source "$(dirname "$0")/../common.sh"
source "$deploy/systemd.sh"
