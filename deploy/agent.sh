# shellcheck shell=bash disable=SC2154
# What the agent's installers share. Each defines `place_file KIND FILE [SUBFOLDER]`, which sets `placed` to the path for
# the agent, and `finish_placing KIND`, after which those paths hold the files.
usage="usage: $0 --code CODE --data [NAME=]FILE... [-- OPTIONS OF fedwatt-agent run]
CODE is from 'fedwatt enroll NAME --code'. Instead of it, give --identity NAME.fedwatt, or neither to keep the installed identity.
Repeat --data with a NAME for each dataset. Options such as --tag go after --.
With no arguments, it upgrades an installed agent and keeps its options."
# An identity from a code is in the state folder, as that is where the agent may write its renewed certificate.
copied_identity=$home/identity.fedwatt enrolled_identity=$home/state/identity.fedwatt
used_code=$home/used-code.sha256

# Sets `code`, `identity`, `profile`, `options`, and the arrays `data_files` and `data_names`. A name may be empty.
parse_arguments() {
    code="" identity="" profile="" options=() data_files=() data_names=()
    if (($# == 0)) && [[ -f $home/arguments ]]; then
        return
    fi
    local is_ours=yes name file dataset
    while (($#)); do
        name=${1%%=*}
        case $name in
            -h | --help) echo "$usage" && exit ;;
            --) is_ours="" ;;
            --state) die "the agent keeps its state in $home/state; leave out --state" ;;
            --code)
                if [[ $1 == *=* ]]; then code=${1#*=}; else shift && code=${1-}; fi
                [[ $code ]] || die "--code needs the code from 'fedwatt enroll NAME --code'"
                # A code that was wrapped arrives as several words.
                while [[ ${2-} && $2 != -* ]]; do shift && code+=" $1"; done
                ;;
            --identity | --data | --power-profile)
                if [[ $1 == *=* ]]; then file=${1#*=}; else shift && file=${1-}; fi
                [[ ! $file =~ fedwatt[0-9]+-[a-z2-7]{60} ]] || die "$name: that is a code; give it to --code"
                dataset=""
                if [[ $name == --data && ! -e $file && $file =~ ^([^/=]+)=(.*)$ ]]; then
                    dataset=${BASH_REMATCH[1]} file=${BASH_REMATCH[2]}
                fi
                [[ -f $file && -r $file ]] || die "$name: cannot read the file '$file'"
                file=$(realpath --no-symlinks -- "$file")
                if [[ $name == --data ]]; then
                    data_names+=("$dataset") data_files+=("$file")
                else
                    printf -v "${name##*-}" %s "$file"
                fi
                ;;
            *)
                [[ ! $is_ours ]] || die "unknown argument '$1'; the agent's own options go after --"
                options+=("$1")
                ;;
        esac
        shift
    done
    [[ ! $code || ! $identity ]] || die "give either --code or --identity"
    [[ ${data_files[0]-} && ($code || $identity || -f $copied_identity || -f $enrolled_identity) ]] || die "$usage"
    # A slip must not replace a working identity.
    [[ ! $identity ]] || grep -q 'PRIVATE KEY' "$identity" ||
        die "$identity: not an identity; give the file from 'fedwatt enroll'"
}

# Catches a mistyped option, or a runtime that would crash here, while an earlier installation still runs.
check_options() {
    local name unread=()
    for name in "${data_names[@]-}"; do unread+=(--data "${name:+$name=}unread"); done
    "$venv/bin/fedwatt-agent" run "${unread[@]}" "${options[@]}" --only-check
}

# use_code [PREFIX COMMAND]... makes the key and the identity. If that fails, an earlier installation is left as it was.
# A code works only once, so a second run with the same one keeps the identity that it made.
use_code() {
    [[ $code ]] || return 0
    local address=() word previous="" hash
    hash=$(sha256sum <<<"${code//[[:space:]]/}")
    [[ ! -f $enrolled_identity || ! -f $used_code || $(<"$used_code") != "$hash" ]] || return 0
    for word in "${options[@]}"; do # the agent's --broker replaces the address in the code too
        if [[ $previous == --broker ]]; then address=(--broker "$word"); fi
        if [[ $word == --broker=* ]]; then address=("$word"); fi
        previous=$word
    done
    (cd "$home" && "$@" "$venv/bin/fedwatt-agent" enroll --out "$enrolled_identity" --replace "${address[@]}" <<<"$code") ||
        die "the device was not enrolled; mend the above and run this again. Leave out --code to keep an installed identity."
    rm -f "$copied_identity"
    echo "$hash" >"$used_code"
}

# copy_private FROM TO [OPTION OF install]... never shows half a file, and FROM may be TO.
copy_private() {
    install -m 600 "${@:3}" "$1" "$2.new"
    mv -f "$2.new" "$2"
}

# Sets `arguments` for `fedwatt-agent run`, and stores them for the next upgrade.
configure() {
    local index name
    if [[ ${data_files[0]-} ]]; then
        if [[ $identity && ! $identity -ef $enrolled_identity ]]; then
            copy_private "$identity" "$copied_identity" "$@"
            rm -f "$enrolled_identity"
        fi
        identity=$enrolled_identity
        if [[ -f $copied_identity ]]; then identity=$copied_identity; fi
        arguments=(--identity "$identity" --state "$home/state")
        for index in "${!data_files[@]}"; do
            name=${data_names[index]}
            place_file data "${data_files[index]}" "${name:+named/$name/}"
            arguments+=(--data "${name:+$name=}$placed")
        done
        finish_placing data
        if [[ $profile ]]; then
            place_file profile "$profile"
            finish_placing profile
            arguments+=(--power-profile "$placed")
        fi
        printf '%s\0' "${arguments[@]}" "${options[@]}" >"$home/arguments"
    fi
    mapfile -d '' arguments <"$home/arguments"
}

# run_doctor [PREFIX COMMAND]... Call it with the agent stopped, as the broker allows an identity one connection.
run_doctor() {
    local status=0
    (cd "$home" && "$@" "$venv/bin/fedwatt-agent" doctor "${arguments[@]}") || status=$?
    ((status <= 1)) || die "the agent cannot start; mend the above and run this again"
    ((status == 0)) || say "Mend what the checks above found. A broker that is not up yet needs nothing: the agent waits."
}
