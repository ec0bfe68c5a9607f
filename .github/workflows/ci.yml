name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # .ci/run needs Debian, and a root that may mount and use ptrace and cgroups.
    container:
      image: rust:bookworm
      options: --privileged --init --cgroupns=host
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
