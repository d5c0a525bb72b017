# The broker and a coordinator, on the folder in FEDWATT_DIR: it holds task.toml, its files and fleet/.
name: fedwatt

x-service: &service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  user: ${FEDWATT_USER:-1000:1000}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # which rotates
  restart: unless-stopped

x-fedwatt: &fedwatt
  <<: *service
  network_mode: service:network
  ulimits:
    nofile: 65536
  environment:
    FEDWATT_PORT: ${FEDWATT_PORT:-8883}
    XDG_STATE_HOME: /work/state # for the secret noise buffers of a task with [privacy]
  volumes:
    - ${FEDWATT_DIR:?name the folder that holds task.toml}:/work

services:
  # The other two share its loopback, which the broker's certificate covers.
  # If the broker owned the network, its restart would cut the coordinator off.
  network:
    <<: *service
    entrypoint: [sleep, infinity]
    ports:
      - ${FEDWATT_PORT:-8883}:${FEDWATT_PORT:-8883}
      - 127.0.0.1:8470:8470

  broker:
    <<: *fedwatt
    command: [broker]

  coordinator:
    <<: *fedwatt
    command: >-
      serve task.toml --out run --fleet-dir fleet
      --broker mqtts://127.0.0.1:${FEDWATT_PORT:-8883} --dashboard 0.0.0.0:8470
    depends_on: [broker]
    restart: on-failure # it exits 0 when the task is done
