#!/usr/bin/env bash
# Keeps the agent running under Termux, which has no init. Installed as `fedwatt-service`.
set -u
home=$HOME/.fedwatt-agent
max_log_bytes=1000000

# Holds two files: log, and the one before it.
keep_log() {
    local LC_ALL=C line size
    trap '' TERM # to outlive the agent, and keep its last words
    touch "$home/log"
    size=$(wc -c <"$home/log")
    while IFS= read -r line; do
        if (((size += ${#line} + 1) > max_log_bytes)); then
            mv -f "$home/log" "$home/log.old"
            size=$((${#line} + 1))
        fi
        printf '%s\n' "$line" >>"$home/log"
    done
}

case ${1-} in
    start)
        # Everything started here inherits the lock, so a pid left from before a reboot is never trusted.
        exec 9>>"$home/lock" || exit
        flock --nonblock 9 || exit 0
        termux-wake-lock 9>&-
        setsid bash "$0" supervise </dev/null &>/dev/null &
        echo $! >"$home/pid"
        ;;
    supervise)
        mapfile -d '' arguments <"$home/arguments"
        while true; do
            nice -n 19 "$(dirname "$0")/fedwatt-agent" run "${arguments[@]}"
            echo "the agent exited with status $?; it starts again in ${FEDWATT_RESTART_S:=10} s"
            sleep "$FEDWATT_RESTART_S"
        done 2>&1 | keep_log
        ;;
    stop)
        if [[ -f $home/lock ]] && ! flock --nonblock "$home/lock" true; then
            group=-$(<"$home/pid")
            kill -TERM -- "$group"
            flock --timeout 30 "$home/lock" true || kill -KILL -- "$group"
            termux-wake-unlock
        fi
        ;;
    *)
        echo "usage: fedwatt-service start|stop" >&2
        exit 2
        ;;
esac
