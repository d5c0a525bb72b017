# shellcheck shell=bash disable=SC2034,SC2154
# What the installers of a keeper and an aggregator share. Both are enrolled as an agent is.
source "$deploy/agent.sh"

# install_member ENROLL_OPTIONS [ARGUMENT OF THE INSTALLER]... installs the program, and enrols it if there is a code.
install_member() {
    usage="usage: $0 --code CODE
CODE is from 'fedwatt enroll NAME $1'. With no arguments, it upgrades an earlier installation."
    shift
    identity=$enrolled_identity code="" options=()
    if [[ ${1-} == --code && ${2-} ]]; then
        code=${*:2} # a code that was wrapped arrives as several words
    elif (($#)); then
        die "$usage"
    fi
    need_root
    [[ $code || -f $identity ]] || die "$usage"
    check_systemd
    prepare_python
    install_fedwatt '[coordinator]'

    make_user "$home/state"
    install -d -m 750 -g "$user" "$home"
    install -d -m 700 -o "$user" -g "$user" "$home/state"
    cd "$home" || exit
    use_code runuser -u "$user" --
}
