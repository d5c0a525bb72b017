#!/usr/bin/env bash
# Removes fedwatt, but not Mosquitto. --purge also deletes the services' user, fleet folder, tasks and runs.
source "$(dirname "$0")/layout.sh"

parse_purge "$@"
need_root
remove_unit fedwatt-service.service
remove_unit fedwatt-coordinator@.service
remove_unit fedwatt-broker.service
unlink_program fedwatt "$programs"
unlink_program fedwatt-power "$programs"
remove_user_and_files
