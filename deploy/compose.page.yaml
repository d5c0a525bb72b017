# Adds HTTPS for the page that browsers join by. Use it together with compose.yaml.
services:
  network:
    ports:
      - 80:80
      - 443:443

  # It shares the others' loopback, which is the only place where the gateway speaks plain HTTP.
  proxy:
    image: caddy:2
    command: [caddy, reverse-proxy, --from, "${FEDWATT_PAGE_HOST:?name the host of the page}", --to, "127.0.0.1:8480"]
    network_mode: service:network
    user: ${FEDWATT_USER:-1000:1000}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    cap_add: [NET_BIND_SERVICE] # the image's program is marked with it, and cannot start without
    security_opt: ["no-new-privileges:true"]
    environment:
      XDG_CONFIG_HOME: /tmp
    volumes:
      # Docker would make a missing folder for root, and Caddy could then not keep its certificates.
      - type: bind
        source: ${FEDWATT_DIR:?name the folder that holds task.toml}/caddy
        target: /data
        bind:
          create_host_path: false
    ulimits:
      nofile: 65536
    logging:
      driver: local
    restart: unless-stopped
