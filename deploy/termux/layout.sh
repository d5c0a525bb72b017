# shellcheck shell=bash disable=SC2034
source "$(dirname "$0")/../common.sh"
[[ ${PREFIX-} && $(command -v termux-wake-lock) ]] || die "this is for Termux; on Linux, use the scripts in deploy/linux"
venv=$PREFIX/opt/fedwatt-agent
home=$HOME/.fedwatt-agent
boot=$HOME/.termux/boot/fedwatt-agent

service() { bash "$deploy/termux/service.sh" "$1"; }
