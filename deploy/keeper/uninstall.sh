#!/usr/bin/env bash
# Removes the keeper. --purge also deletes its user, its key, its identity and its record of what it has released.
source "$(dirname "$0")/layout.sh"

parse_purge "$@"
need_root
remove_unit "$unit"
remove_user_and_files
