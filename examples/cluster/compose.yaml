# This file is untested. nats.conf and certificates.sh, which it uses, are tested.
#
#   ./certificates.sh nats1 nats2 nats3 localhost
#   export NATS_PASSWORD=p$(openssl rand -hex 20)
#   docker compose up -d
#   export NATS_URL=tls://localhost:4221,tls://localhost:4222,tls://localhost:4223
#   export NATS_USER=shipfold NATS_CA=$PWD/ca.pem
#   shipfold up
#
# Run the actors outside containers, so that they can use your toolchains and create sandboxes.

x-server: &server
  image: nats:2.12
  command: [-c, nats.conf]
  working_dir: /cluster
  restart: unless-stopped

x-settings: &settings
  LISTEN: 0.0.0.0:4222
  CLUSTER_LISTEN: 0.0.0.0:6222
  ROUTES: "[nats://nats1:6222, nats://nats2:6222, nats://nats3:6222]"
  STORE: /data
  NATS_PASSWORD: ${NATS_PASSWORD:?set NATS_PASSWORD}

services:
  nats1:
    <<: *server
    environment: { <<: *settings, NAME: nats1 }
    ports: ["127.0.0.1:4221:4222"]
    volumes: [".:/cluster:ro", "nats1:/data"]
  nats2:
    <<: *server
    environment: { <<: *settings, NAME: nats2 }
    ports: ["127.0.0.1:4222:4222"]
    volumes: [".:/cluster:ro", "nats2:/data"]
  nats3:
    <<: *server
    environment: { <<: *settings, NAME: nats3 }
    ports: ["127.0.0.1:4223:4222"]
    volumes: [".:/cluster:ro", "nats3:/data"]

volumes:
  nats1:
  nats2:
  nats3:
