# {% capture file %}The service with Postgres and NATS on one machine: see docs/platforms.md.
name: order-service

services:
  service:
    build:
      context: ..
      args:
        FEATURES: nats
    # Docker's default is 10 s. The anchor hands the same figure to the process.
    stop_grace_period: &grace 30s
    environment:
      APP_SHUTDOWN__GRACE_PERIOD: *grace
      DATABASE_URL: postgres://postgres:${POSTGRES_PASSWORD:?}@postgres/postgres
      APP_BROKER__URL: nats://nats:4222
      APP_AUTH__HMAC_SECRET: ${HMAC_SECRET:?}
      APP_AUTH__ISSUER: compose
      APP_AUTH__AUDIENCE: order-service
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9090:9090
    # Compose stops in the reverse order, so these outlive the drain.
    depends_on: [postgres, nats]
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
    restart: unless-stopped

  nats:
    image: nats:2.11-alpine
    command: [-js, --store_dir, /data, --config, /etc/nats/nats.conf]
    volumes:
      - ./nats.conf:/etc/nats/nats.conf:ro
      - nats:/data
    restart: unless-stopped

volumes:
  postgres:
  nats:
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
