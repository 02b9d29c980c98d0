# One image for every Tender process. From the repository's root:
#   docker build -f deploy/Dockerfile -t localhost/tender .
ARG BASE_IMAGE=debian:12-slim
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${BASE_IMAGE} AS base
RUN test -s /etc/ssl/certs/ca-certificates.crt || { apt-get update \
        && apt-get install -y --no-install-recommends ca-certificates \
        && rm -rf /var/lib/apt/lists/*; }
RUN useradd --create-home task
COPY LICENSE /usr/share/doc/tender/
ENTRYPOINT ["tender"]

# `--target prebuilt` takes ./tender, a binary that you have built. The pattern lets a builder that
# runs every stage go on without one.
FROM base AS prebuilt
COPY deploy/container-agent tende[r] /usr/bin/

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package tender

FROM base
COPY --from=build /src/deploy/container-agent /src/target/release/tender /usr/bin/
