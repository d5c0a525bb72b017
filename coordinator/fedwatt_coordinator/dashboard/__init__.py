"""Shows a run as a web page (live, in a file or in a notebook), and as metrics for Prometheus.

Theory of operation
-------------------
A `Watcher` (view.py) reads the run's database into a `View`. After the first time it reads only what has changed
(ledger.py), so following a large run is cheap. An `Edition` (updates.py) turns each view into what the browser gets:
HTML for the parts that are text, and tables of numbers for the devices and the learning curves. The page's scripts
(static/) put that HTML in place without disturbing the reader, draw the charts, and search and sort the devices.

A saved page holds one such update. A live page asks for the next as soon as it has one, and gets only the rows that
have changed (live.py). When the server ends, each open page gets a last update, and then works like a saved one.

A service's page (service_site.py) lists its tasks and one page of its devices. The server searches and sorts those, as
there may be a million, and the page loads itself again to stay up to date.
"""
