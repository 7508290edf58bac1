# Any Debian or Ubuntu image with Python 3.11 or later will do.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# Debian's own Python comes without what a virtual environment needs.
RUN python3 -c 'import ensurepip' 2>/dev/null || { \
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends python3-venv; }
WORKDIR /source
COPY . .
# py-spy lets a stall alert show the line that each rank is at.
RUN python3 -m venv /opt/gpuward \
    && /opt/gpuward/bin/pip install --no-cache-dir -c constraints.txt . py-spy

FROM ${BASE}
# curl is for the health check, and ssh for ssh.hosts and collector.scheduler_host.
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends ca-certificates curl openssh-client \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/gpuward --no-create-home gpuward \
    && install -d -m 700 -o gpuward -g gpuward /var/lib/gpuward
COPY --from=build /opt/gpuward /opt/gpuward
# The environment wins over a mounted file, so the bot and the health check agree on the folder.
ENV PATH=/opt/gpuward/bin:$PATH \
    GPUWARD_SERVER__STATE_DIR=/var/lib/gpuward
USER 10001:10001
VOLUME /var/lib/gpuward
EXPOSE 8765
# Through the private socket, which is there whatever the settings say of ports and TLS.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD curl --fail --silent --show-error --max-time 8 --noproxy '*' \
        --unix-socket "$GPUWARD_SERVER__STATE_DIR/bot.sock" http://bot/healthz || exit 1
ENTRYPOINT ["gpuward"]
CMD ["serve"]
