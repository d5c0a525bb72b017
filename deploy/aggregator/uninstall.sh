#!/usr/bin/env bash
# Removes the aggregator. --purge also deletes its user, its identity and any updates that it still holds.
source "$(dirname "$0")/layout.sh"

parse_purge "$@"
need_root
remove_unit "$unit"
remove_user_and_files
