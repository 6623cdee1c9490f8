# Runs every check and test, and builds the image without pushing it.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # The same version as in the Dockerfile.
      RUSTUP_TOOLCHAIN: "1.100"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The full history, so that a test can build an earlier revision.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - run: cargo xtask test

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: docker/setup-buildx-action@v3
      - uses: docker/build-push-action@v6
        with:
          load: true
          tags: service:ci
          cache-from: type=gha
          # `max` keeps the build stage, and with it the layer of dependencies.
          cache-to: type=gha,mode=max
      # Fails if a shared library is missing, or if the program is the Dockerfile's empty one.
      - run: docker run --rm service:ci --help | grep migrate
