# Makes a runner of a toolchain image:
#   docker build -f deploy/runner.Dockerfile --build-arg TOOLCHAIN=python:3.13 -t my-runner deploy
ARG TOOLCHAIN=node:22-bookworm
ARG SIDEWORK=sidework

# hadolint ignore=DL3006
FROM ${SIDEWORK} AS program

# hadolint ignore=DL3006
FROM ${TOOLCHAIN}
USER 0:0
RUN mkdir -p /workspace /var/lib/sidework && chown 10001:10001 /workspace && chmod 1777 /var/lib/sidework
COPY --from=program /usr/local/bin/sidework /usr/local/bin/
ENV SIDEWORK_RUNNER_USER=10001:10001 SIDEWORK_STATE_DIR=/var/lib/sidework/state
USER 10001:10001
WORKDIR /workspace
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["sidework", "health"]
ENTRYPOINT ["sidework"]
CMD ["serve", "runner"]
