# shellcheck shell=bash disable=SC2154
# What every installer shares. The script that sources this sets `venv`, and `home` for what outlives an upgrade.
set -euo pipefail
umask 022 # a service's user must be able to read what root installs
deploy=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

say() { printf '%s\n' "$*" >&2; }

die() {
    say "Error: $*"
    exit 1
}

pip() { "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

# make_venv PYTHON [VENV OPTION]...
make_venv() {
    # A venv outlives neither a change of interpreter nor a half-finished start.
    if [[ $(realpath -m "$venv/bin/python") != "$(realpath "$1")" ]] || ! pip --version &>/dev/null; then
        "$1" -m venv --clear "${@:2}" "$venv"
    fi
}

# install_fedwatt [[EXTRAS]]
install_fedwatt() {
    say "Installing fedwatt in $venv"
    # From inside, as pip would read brackets or a semicolon in the checkout's path as part of a requirement.
    (cd "$deploy/.." && pip install ".${1-}")
}

# link_program NAME FOLDER
link_program() {
    mkdir -p "$2"
    ln -sfn "$venv/bin/$1" "$2/$1"
}

# unlink_program NAME FOLDER leaves a program of that name that came from elsewhere.
unlink_program() {
    [[ $(readlink "$2/$1") != "$venv/bin/$1" ]] || rm "$2/$1"
}

parse_purge() {
    [[ $* == "" || $* == --purge ]] || die "usage: $0 [--purge]"
    purge=$*
}

remove_files() {
    rm -rf "$venv"
    if [[ $purge ]]; then
        rm -rf "$home"
        say "Removed, with everything in $home."
    else
        say "Removed, except for $home. --purge deletes that too."
    fi
}
