"""The gateway: the one address at which browsers load the page, join a fleet and reach its broker.

Theory of operation

A browser cannot present a client certificate to a WebSocket, and trusts no authority of ours. So it talks HTTPS to the
gateway, directly or through a reverse proxy, and the gateway talks to the broker for it:

1. `site.py` serves the page and its files. A path is only ever looked up in a table, never opened.
2. `api.py` trades a link's code and a password of the browser's making for a name. `fleet/links.py` decides, and
   `directory.py` saves the decisions in batches, so that a crowd costs the broker few reloads.
3. `bridge.py` checks the password in MQTT's CONNECT, and connects to the broker with a certificate for that member. The
   broker's access rules then hold as for any device. `packets.py` applies the same rules to each packet on its way, so
   they also hold on a broker that has none.
4. Revoking a browser marks it in the register. The gateway sees that and hangs up. No certificate has left the server,
   so the broker has none to refuse, and never needs a restart.

`service.py` runs all this on one event loop, in a thread. Anyone may connect, so `listener.py` bounds the time, memory
and sockets that strangers can take, and `rates.py` counts each sender's requests apart from the others'.
"""
