# {% capture file %}Builds the service into an image with no shell, run by a user without privileges.
ARG BUILD_IMAGE=rust:1.100-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
# Cargo features beside the default ones. `kafka` needs make, g++ and libssl-dev here and
# libssl3 at run time, which the default images have.
ARG FEATURES=""
# Queries are checked against .sqlx/, so no database is needed.
ENV SQLX_OFFLINE=true

# Dependencies are built against empty sources, in a layer that outlives changes to the real
# ones. Unlike a cache mount, a layer can also be kept between CI runs.
COPY Cargo.toml Cargo.lock ./
COPY patches patches
COPY xtask/Cargo.toml xtask/
RUN mkdir src xtask/src \
    && touch src/lib.rs xtask/src/lib.rs \
    && echo 'fn main() {}' | tee build.rs src/main.rs xtask/src/main.rs \
    && cargo build --release --locked --package order-service --features "${FEATURES}"

COPY . .
# COPY keeps modification times, so without `touch` Cargo would keep the empty program.
RUN touch build.rs src/lib.rs src/main.rs \
    && cargo build --release --locked --package order-service --features "${FEATURES}"

FROM ${RUNTIME_IMAGE}
COPY --from=build /build/target/release/order-service /usr/local/bin/
USER 65532:65532
EXPOSE 8080 9090
# The exec form makes the binary PID 1, so that SIGTERM reaches it.
ENTRYPOINT ["/usr/local/bin/order-service"]
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
