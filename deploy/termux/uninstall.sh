#!/usr/bin/env bash
# Removes the agent, but not Termux's packages. --purge also deletes its state, its log and its identity.
source "$(dirname "$0")/layout.sh"

parse_purge "$@"
service stop
rm -f "$boot"
unlink_program fedwatt-agent "$PREFIX/bin"
unlink_program fedwatt-service "$PREFIX/bin"
remove_files
