# Any Debian or Ubuntu image with Python 3.11 or later works as the base.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# Debian's own Python lacks ensurepip, which is needed to create a virtual environment.
RUN python3 -c 'import ensurepip' 2>/dev/null || { \
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends python3-venv; }
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/gpuward \
    && /opt/gpuward/bin/pip install --no-cache-dir -c constraints.txt '.[apprise,kubernetes,nats]'

FROM ${BASE}
# curl is for the health check, and ssh for ssh.hosts and collector.scheduler_host.
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends ca-certificates curl openssh-client \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/gpuward --no-create-home gpuward \
    && install -d -m 700 -o gpuward -g gpuward /var/lib/gpuward
COPY --from=build /opt/gpuward /opt/gpuward
# This variable overrides any mounted settings file, so the bot and the health check always use
# the same state folder.
ENV PATH=/opt/gpuward/bin:$PATH \
    GPUWARD_SERVER__STATE_DIR=/var/lib/gpuward
USER 10001:10001
VOLUME /var/lib/gpuward
EXPOSE 8765
# The check uses the bot's private socket, which exists whatever the port and TLS settings are.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD curl --fail --silent --show-error --max-time 8 --noproxy '*' \
        --unix-socket "$GPUWARD_SERVER__STATE_DIR/bot.sock" http://bot/healthz || exit 1
ENTRYPOINT ["gpuward"]
CMD ["serve"]
