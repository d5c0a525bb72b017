# The broker and the coordinator. It has no PyTorch, so export bundles elsewhere.
FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group fedwatt
COPY . /src
RUN pip install --no-cache-dir '/src[coordinator]'
# Compose may run it under a number that has no name or home here.
ENV HOME=/tmp USER=fedwatt
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["fedwatt"]
