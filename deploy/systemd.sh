# shellcheck shell=bash disable=SC2034,SC2154
# What the installers for systemd machines share. The script that sources this also sets `user`.
units=/etc/systemd/system
programs=/usr/local/bin

need_root() {
    ((EUID == 0)) || die "run this with sudo"
    PATH=$PATH:/usr/sbin:/sbin
}

has_systemd() { [[ -d /run/systemd/system ]]; }

apt_install() {
    command -v apt-get >/dev/null || die "install $* and run this again"
    say "Installing $*"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# The system's Python by default, as one in a home folder is out of a service's reach.
prepare_python() {
    local python
    python=$(command -v "${FEDWATT_PYTHON:-/usr/bin/python3}") || true
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
        die "fedwatt needs Python 3.10 or newer; install one outside /home and /root, and name it in FEDWATT_PYTHON"
    [[ ! $(realpath "$python") =~ ^/(home|root)/ ]] ||
        die "a service cannot use $python, as it is in a home folder; name another in FEDWATT_PYTHON"
    "$python" -c 'import ensurepip' 2>/dev/null || apt_install "$(basename "$python")-venv"
    make_venv "$python"
}

make_user() {
    id "$user" &>/dev/null ||
        useradd --system --user-group --no-create-home --home-dir "$1" --shell /usr/sbin/nologin "$user"
}

# Sets `systemd_version`, which stays empty if systemd does not tell. The units need StateDirectory, of version 235.
check_systemd() {
    systemd_version=$(systemctl --version 2>/dev/null | sed -n '1s/^systemd \([0-9]\+\).*/\1/p') || true
    ! systemd_predates 235 ||
        die "fedwatt's services need systemd 235 or newer, and this is $systemd_version; upgrade the system"
}

systemd_predates() { [[ $systemd_version ]] && ((systemd_version < $1)); }

# Copies a unit from standard input, without the settings that this systemd does not know. JetPack 4 has version 237.
fit_to_systemd() {
    local line
    local -A since=([ProtectHostname]=242 [RestrictSUIDSGID]=242 [OOMPolicy]=243
        [ProtectKernelLogs]=244 [ProtectClock]=245 [ProtectProc]=247)
    while IFS= read -r line; do
        if [[ $line == SystemCallFilter=@system-service ]] && systemd_predates 239; then
            # It would skip the unknown group and so allow almost no call. This denies the dangerous ones instead.
            echo 'SystemCallFilter=~@clock @cpu-emulation @debug @module @mount @obsolete @privileged @raw-io @reboot @swap'
        elif [[ ! $line =~ ^([A-Za-z]+)= ]] || ! systemd_predates "${since[${BASH_REMATCH[1]}]-0}"; then
            printf '%s\n' "$line"
        fi
    done
}

# install_unit FILE [LAST LINES]
install_unit() {
    mkdir -p "$units"
    { cat "$1" && echo && cat "$deploy/hardening.conf" && printf '%s\n' "${2-}"; } | fit_to_systemd >"$units/${1##*/}"
    if has_systemd; then systemctl daemon-reload; fi
}

# start_service WHAT enables and starts `unit`. Where systemd is not running, it says so and returns 1.
start_service() {
    if command -v systemctl >/dev/null; then systemctl --quiet enable "$unit" || die "$unit could not be enabled"; fi
    if ! has_systemd; then
        say "systemd is not running, so the $1 is installed but not started."
        return 1
    fi
    systemctl restart "$unit" || die "the $1 did not start; see journalctl -u $unit"
    say "The $1 is running, and starts at boot. Its log: journalctl -u $unit"
}

# remove_unit NAME also stops and disables every instance of a template.
remove_unit() {
    local instances=${1/@/@*}
    if has_systemd && [[ -f $units/$1 ]]; then systemctl stop "$instances"; fi
    find "$units" -type l -name "$instances" -delete
    rm -f "$units/$1"
    if [[ $purge ]]; then find "$units" -maxdepth 1 -name "$instances.d" -exec rm -r {} +; fi
    if has_systemd; then systemctl daemon-reload; fi
}

remove_user_and_files() {
    # While its files stay, the user stays too, so that no other gets its number and with it the keys.
    if [[ $purge ]] && id "$user" &>/dev/null; then userdel "$user"; fi
    remove_files
}
