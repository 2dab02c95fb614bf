# The three services on one machine. In this folder: docker compose up --build --wait
name: sidework

x-confined: &confined
  image: sidework
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 10s
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-after-certs: &after-certs
  certs: {condition: service_completed_successfully}

services:
  # The only container that sees the authority's key. It hands each service its own certificate, and exits.
  certs:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile}
    restart: "no"
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    healthcheck: {disable: true}
    entrypoint:
      - sh
      - -ec
      - |
        sidework certs /authority/certs "$$@"
        give() {
          chown 0 /out/$$1
          cp --remove-destination /authority/certs/$$1/* /out/$$1
          chown $$2 /out/$$1/*
        }
        give public 10001
        give coordinator 10001
        give subagent 10001
        give runner-local 0
      - certs
    command: [--host, coordinator]
    volumes:
      - authority:/authority
      - public-tls:/out/public
      - coordinator-tls:/out/coordinator
      - subagent-tls:/out/subagent
      - runner-tls:/out/runner-local

  coordinator:
    <<: *confined
    depends_on: *after-certs
    command: [serve, coordinator]
    environment:
      SIDEWORK_SERVER_LISTEN: 0.0.0.0:7433
      SIDEWORK_SERVER_TLS_CERT: /etc/sidework/public/tls.crt
      SIDEWORK_SERVER_TLS_KEY: /etc/sidework/public/tls.key
      SIDEWORK_CLUSTER_CREDENTIALS: /etc/sidework/tls
      SIDEWORK_CLUSTER_LISTEN: 0.0.0.0:7434
      SIDEWORK_CLUSTER_SUBAGENTS: subagent:7436
    ports: ["${PUBLISH:-127.0.0.1:7433}:7433"]
    networks: [agents, commands]
    tmpfs: [/tmp]
    volumes:
      - coordinator-state:/var/lib/sidework
      - coordinator-tls:/etc/sidework/tls:ro
      - public-tls:/etc/sidework/public:ro

  subagent:
    <<: *confined
    depends_on: *after-certs
    command: [serve, subagent]
    environment:
      SIDEWORK_CLUSTER_CREDENTIALS: /etc/sidework/tls
      SIDEWORK_CLUSTER_COORDINATORS: coordinator:7434
      # From your shell or a .env file, where set.
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      ANTHROPIC_MODEL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      OPENAI_MODEL:
    networks: [agents]
    tmpfs: [/tmp]
    volumes:
      - subagent-state:/var/lib/sidework
      - subagent-tls:/etc/sidework/tls:ro

  runner:
    <<: *confined
    depends_on: *after-certs
    image: ${RUNNER_IMAGE:-sidework}
    command: [serve, runner]
    # Root, so that it can start commands as a user who cannot read its key or its records.
    user: "0:0"
    cap_add: [CHOWN, KILL, SETGID, SETUID]
    # Toolchains write caches outside the workspace.
    read_only: false
    pids_limit: 4096
    environment:
      SIDEWORK_STATE_DIR: /var/lib/runner
      SIDEWORK_RUNNER_USER: "10001:10001"
      SIDEWORK_CLUSTER_CREDENTIALS: /etc/sidework/tls
      SIDEWORK_CLUSTER_COORDINATORS: coordinator:7434
    networks: [commands]
    volumes:
      - runner-state:/var/lib/runner
      - runner-tls:/etc/sidework/tls:ro
      - workspace:/workspace

# Two, so that commands share none with the holder of the provider keys.
networks:
  agents:
  commands:

volumes:
  authority:
  public-tls:
  coordinator-tls:
  subagent-tls:
  runner-tls:
  coordinator-state:
  subagent-state:
  runner-state:
  workspace:
