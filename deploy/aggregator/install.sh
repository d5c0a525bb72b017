#!/usr/bin/env bash
# Installs or upgrades an aggregator as a systemd service, on another machine than the fleet's server.
source "$(dirname "$0")/layout.sh"
source "$deploy/member.sh"

install_member "--aggregator --code" "$@"
install_unit "$deploy/aggregator/$unit"
start_service aggregator || true
