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

# install_unit FILE [LAST LINE]
install_unit() {
    mkdir -p "$units"
    { cat "$1" && echo && cat "$deploy/hardening.conf" && printf '%s\n' "${2-}"; } >"$units/${1##*/}"
    if has_systemd; then systemctl daemon-reload; fi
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
