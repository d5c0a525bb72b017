# The broker, the page, the coordinator or the service, and aggregators. It has no PyTorch, so export bundles elsewhere.
# This stage only fetches the page's third-party packages, so that the image needs no npm.
FROM node:22-bookworm-slim AS packages
WORKDIR /packages
COPY edge_agent/web/package.json /tmp/package.json
RUN node -p 'Object.entries(require("/tmp/package.json").dependencies).map((each) => each.join("@")).join(" ")' \
    | xargs npm pack --ignore-scripts

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group fedwatt
COPY . /src
RUN pip install --no-cache-dir '/src[coordinator]'
ENV FEDWATT_PAGE_FILES=/usr/local/share/fedwatt/page
RUN --mount=from=packages,source=/packages,target=/packages fedwatt setup-page --from /packages
# Compose may run it under a number that has no name or home here.
ENV HOME=/tmp USER=fedwatt
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["fedwatt"]
