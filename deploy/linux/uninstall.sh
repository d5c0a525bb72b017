#!/usr/bin/env bash
# Removes the agent. --purge also deletes its user, its state, its identity and its copy of the data.
source "$(dirname "$0")/layout.sh"

parse_purge "$@"
need_root
remove_unit "$unit"
unlink_program fedwatt-agent "$programs"
remove_user_and_files
