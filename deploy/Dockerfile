# From the repository's root: docker build -f deploy/Dockerfile -t sidework .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Static, so that it runs in any image. Naming the target keeps that flag away from procedural macros.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --target host-tuple \
    && cp target/*/release/sidework /usr/local/bin/

FROM debian:bookworm-slim
# Debian's archive drops old versions, so pinned ones would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 sidework \
    && useradd --uid 10001 --gid 10001 --home-dir /workspace --shell /bin/bash sidework \
    && install -d -o 10001 -g 10001 /workspace \
    && install -d -m 1777 /var/lib/sidework
COPY --from=build /usr/local/bin/sidework /usr/local/bin/
# Commands are this user even when the container is started as root.
ENV SIDEWORK_RUNNER_USER=10001:10001 SIDEWORK_STATE_DIR=/var/lib/sidework/state
USER 10001:10001
WORKDIR /workspace
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["sidework", "health"]
ENTRYPOINT ["sidework"]
CMD ["serve"]
