"""Ways to see what a secured fleet's broker lets a client do."""

import json
import queue
from contextlib import suppress

import paho.mqtt.client as mqtt

from fedwatt_wire.broker import Broker
from tests.support.fleet import command
from tests.support.waiting import until

ROOT = "fedwatt/1/default"


class Client:
    """Plain paho, which asks for everything and publishes wherever it is told."""

    def __init__(self, url, tls, client_id="anyone"):
        broker, self.heard, self.is_in, self.is_out = Broker.parse(url), queue.Queue(), False, False
        transport = "websockets" if broker.scheme == "wss" else "tcp"
        self.paho = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id, transport=transport, reconnect_on_failure=False
        )
        self.paho.tls_set_context(tls)
        if broker.username:
            self.paho.username_pw_set(broker.username, broker.password)
        self.paho.on_connect = lambda *_: self.paho.subscribe("#", 1)
        self.paho.on_subscribe = lambda *_: setattr(self, "is_in", True)
        self.paho.on_disconnect = lambda *_: setattr(self, "is_out", True)
        self.paho.on_message = lambda _c, _u, message: self.heard.put(message.topic.removeprefix(f"{ROOT}/"))
        with suppress(OSError):
            self.paho.connect(broker.host, broker.port)
            self.paho.loop_start()
            until(lambda: self.is_in or self.is_out)

    def say(self, *topics):
        for topic in topics:
            self.paho.publish(f"{ROOT}/{topic}", "{}", qos=1).wait_for_publish(10)

    def heard_before(self, last):
        return list(iter(lambda: self.heard.get(timeout=30), last))


def doctor(folder, name):
    result = command("fedwatt-agent", "doctor", "--identity", f"{name}.fedwatt", "--state", "s", "--json", cwd=folder)
    return result.returncode, {check["name"]: check for check in json.loads(result.stdout)["checks"]}
