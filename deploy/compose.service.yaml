# Makes the coordinator a service on FEDWATT_DIR/farm, and adds its aggregators. Use it together with compose.yaml.
services:
  coordinator:
    command: >-
      service --fleet-dir fleet --remote-aggregators
      --broker mqtts://127.0.0.1:${FEDWATT_PORT:-8883} --dashboard 0.0.0.0:8470
    environment:
      FEDWATT_DIR: farm # also for the commands that `docker compose exec` runs
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8470/healthz')"]
      start_period: 30s
    stop_grace_period: 30s
    restart: unless-stopped

  aggregator:
    extends:
      file: compose.yaml
      service: broker
    scale: ${FEDWATT_AGGREGATORS:-2}
    # Each replica takes the first identity that no other has locked, with the updates that were left under it.
    entrypoint:
      - sh
      - -c
      - |
        for identity in *.fedwatt; do
          [ -f "$$identity" ] && exec 9>"$$identity.lock" && flock --nonblock 9 &&
            exec fedwatt aggregator --identity "$$identity" --state "$$identity.state" "$$@"
        done
        echo "Error: no identity is free; make one with: fedwatt enroll NAME --aggregator --out aggregators" >&2
        exit 1
      - aggregator
    command: --broker mqtts://127.0.0.1:${FEDWATT_PORT:-8883} ${FEDWATT_AGGREGATOR_OPTIONS:-}
    volumes:
      # This takes the place of the whole folder, so that an aggregator cannot read the fleet's keys.
      - type: bind
        source: ${FEDWATT_DIR:?name the folder that holds fleet/}/aggregators
        target: /work
        bind:
          create_host_path: false
    depends_on: [broker]
