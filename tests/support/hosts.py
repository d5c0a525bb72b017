"""Two network namespaces, with a slow and lossy wire between them in a third."""

import os
import secrets
import shutil
import signal
import subprocess

from tests.support.waiting import until

SERVER_ADDRESS, DEVICE_ADDRESS = "10.77.0.1", "10.77.0.2"
PROGRAMS = ("ip", "nft", "vde_switch", "wirefilter")


def can_make_hosts():
    return os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))


class Hosts:
    """The delay and the loss apply in each direction."""

    def __init__(self, folder):
        self._folder, self._processes, tag = folder, [], secrets.token_hex(3)
        self.server, self.device, self._wire = (f"fedwatt-{tag}-{part}" for part in ("server", "device", "wire"))

    def connect(self, delay_ms):
        for name in self.server, self.device, self._wire:
            subprocess.run(["ip", "netns", "add", name], check=True)
            self._ip(name, "link set lo up")
        for side, host, address in ("a", self.server, SERVER_ADDRESS), ("b", self.device, DEVICE_ADDRESS):
            self._ip(self._wire, f"link add veth-{side} type veth peer name eth0 netns {host}")
            self._ip(self._wire, f"tuntap add tap-{side} mode tap", f"link add bridge-{side} up type bridge")
            self._ip(self._wire, *(f"link set {port}-{side} master bridge-{side} up" for port in ("veth", "tap")))
            # One segment a packet, or a single loss would take many.
            self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 gso_max_segs 1 up")
        switch = self._folder / "switch"
        self._start("vde_switch", "--hub", "--nostdin", "--tap", "tap-a", "--sock", switch)
        until((switch / "ctl").exists)
        self._start("wirefilter", "-v", f"{switch}:tap://tap-b", "-d", str(delay_ms))

    def lose(self, percent):
        rule = f"iifname eth0 ip protocol tcp numgen random mod 100 <= {percent - 1} counter drop"
        rules = f"flush ruleset\ntable ip faults {{\nchain in {{\ntype filter hook input priority 0\n{rule}\n}}\n}}\n"
        for host in self.server, self.device:
            subprocess.run([*self.inside(host), "nft", "-f", "-"], input=rules, text=True, check=True)

    def lost_packets(self):
        rules = subprocess.check_output([*self.inside(self.server), "nft", "list", "ruleset"], text=True)
        return int(rules.partition("packets ")[2].split()[0])

    @staticmethod
    def inside(host):
        return ["ip", "netns", "exec", host]

    def close(self):
        for process in self._processes:
            process.send_signal(signal.SIGKILL)
            process.communicate()
        for name in self.server, self.device, self._wire:
            subprocess.run(["ip", "netns", "delete", name], stderr=subprocess.DEVNULL)

    def _ip(self, host, *commands):
        subprocess.run(["ip", "-n", host, "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def _start(self, *command):
        self._processes.append(
            subprocess.Popen([*self.inside(self._wire), *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        )
