#!/usr/bin/env bash
# Installs or upgrades the agent as a systemd service, on a Jetson or another Linux machine.
source "$(dirname "$0")/layout.sh"
source "$deploy/agent.sh"

# Sets `gpu_build`, `gpu_index` and `gpu_needs` from the release of Jetson Linux.
choose_runtime() {
    gpu_build="" gpu_index="" gpu_needs=()
    [[ -f /etc/nv_tegra_release && ${FEDWATT_GPU-} != no ]] || return 0
    local pattern='R([0-9]+) \(release\), REVISION: ([0-9]+)' major=0 minor=0 release="this release of Jetson Linux"
    if [[ $(</etc/nv_tegra_release) =~ $pattern ]]; then
        major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]} release="Jetson Linux $major.$minor"
    fi
    if ((major >= 38)); then # JetPack 7, with CUDA 13 like PyPI's build
        gpu_build='onnxruntime-gpu>=1.29'
    elif ((major == 36 && minor >= 4)); then # JetPack 6.1 and later, with CUDA 12.6
        gpu_build='onnxruntime-gpu>=1.23' gpu_index=https://pypi.jetson-ai-lab.io/jp6/cu126
        gpu_needs=('numpy<2') # that build fails to import with NumPy 2
    else
        say "No GPU build of ONNX Runtime 1.23 or newer is known for $release, so the agent will train on the CPU." \
            "The GPU needs JetPack 6.1 or newer."
    fi
    gpu_index=${FEDWATT_GPU_INDEX-$gpu_index}
}

install_agent() {
    if [[ $gpu_build ]]; then # first, so that a failure leaves an earlier installation whole
        wheels=$(mktemp -d)
        trap 'rm -rf "$wheels"' EXIT
        pip download --no-deps --only-binary :all: --dest "$wheels" ${gpu_index:+--index-url "$gpu_index"} "$gpu_build" ||
            die "found no $gpu_build for this Python; name another index in FEDWATT_GPU_INDEX, or set FEDWATT_GPU=no"
    fi
    # The two builds own the same files, so one must be gone before the other comes.
    if pip show onnxruntime-gpu &>/dev/null; then pip uninstall --quiet --yes onnxruntime onnxruntime-gpu; fi
    install_fedwatt '[privacy]'
    if [[ $gpu_build ]]; then
        say "Swapping in $gpu_build"
        pip uninstall --yes onnxruntime
        pip install --no-warn-conflicts "$wheels"/*.whl "${gpu_needs[@]}"
    fi
}

# The service sees no home folder, so it gets a copy. That keeps its name, whose ending tells the format.
place_file() {
    placed=$home/$1/${3-}${2##*/}
    install -D -m 640 -g "$user" "$2" "$home/$1.new/${3-}${2##*/}"
}

# The old copies go only now, as they may be the files that were given.
finish_placing() {
    find "$home/$1.new" -type d -exec chgrp "$user" {} + -exec chmod 750 {} +
    rm -rf "${home:?}/$1"
    mv "$home/$1.new" "$home/$1"
}

# Sysfs forgets permissions at each boot, so the unit opens the rails before each start. The + runs that as root.
open_rails() {
    before_start=""
    compgen -G '/sys/bus/i2c/drivers/ina3221*/[0-9]*' >/dev/null || return 0
    install -m 755 "$deploy/linux/open-rails.sh" "$venv/bin/fedwatt-open-rails"
    before_start="ExecStartPre=-+$venv/bin/fedwatt-open-rails $user"$'\n'
    # An old systemd, such as JetPack 4's, keeps /sys read-only even for a + command. The agent has no right to write there.
    if systemd_predates 242; then before_start+=$'ProtectKernelTunables=no\n'; fi
    "$venv/bin/fedwatt-open-rails" "$user" || say "The power rails could not be opened, so energy may be estimated."
}

# Even inside quotes, systemd expands backslashes, % and $.
exec_start() {
    local word
    printf 'ExecStart=%s run' "$venv/bin/fedwatt-agent"
    for word in "${arguments[@]}"; do
        word=${word//\\/\\\\} word=${word//\"/\\\"} word=${word//%/%%} word=${word//\$/\$\$}
        word=${word//$'\n'/\\n} word=${word//$'\r'/\\r}
        printf ' "%s"' "$word"
    done
}

parse_arguments "$@"
need_root
check_systemd
choose_runtime
prepare_python
install_agent
check_options
link_program fedwatt-agent "$programs"

make_user "$home/state"
for group in video render; do # they own the GPU's device files
    if getent group "$group" >/dev/null; then usermod --append --groups "$group" "$user"; fi
done
# Root owns the folder that root writes in, so the service cannot plant a link there.
install -d -m 750 -g "$user" "$home"
install -d -m 700 -o "$user" -g "$user" "$home/state"
use_code runuser -u "$user" --
if has_systemd && [[ -f $units/$unit ]]; then systemctl stop "$unit"; fi
rm -rf "$home/data.new" "$home/profile.new" # which an interrupted installation may have left
configure -o "$user" -g "$user"
open_rails
install_unit "$deploy/linux/$unit" "$before_start$(exec_start)"

run_doctor runuser -u "$user" --
if ! start_service agent; then
    say "To run it by hand:"
    say "  sudo runuser -u $user -- $venv/bin/fedwatt-agent run ${arguments[*]@Q}"
fi
