# Tightwire, and the programs that wg-quick files' hooks call. See docs/guides/containers.md.
#
#   podman build --tag tightwire .
#   docker build --tag tightwire --file Containerfile .
#
# `cargo xtask dist --image` needs no registry: it brings its own BASE and its own `program`.

ARG BASE=docker.io/library/debian:bookworm-slim

FROM docker.io/library/rust:1.95-bookworm AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends \
    clang libclang-dev libelf-dev llvm m4 make pkg-config zlib1g-dev
COPY . /source
RUN cargo install --locked --path /source/crates/tightwire --root /built && strip /built/bin/tightwire

FROM scratch AS program
COPY --from=compiler /built/bin/tightwire /

FROM ${BASE} AS root
ENV DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get upgrade --yes && apt-get install --yes --no-install-recommends \
    busybox iproute2 iptables netbase nftables wireguard-tools
COPY dist/image /scripts
COPY LICENSE-APACHE LICENSE-MIT /image/usr/share/doc/tightwire/
COPY --from=program /tightwire /usr/bin/tightwire
RUN bash /scripts/assemble /image

FROM scratch
COPY --from=root /image /
LABEL org.opencontainers.image.title=Tightwire \
      org.opencontainers.image.description="A WireGuard gateway on AF_XDP"
ENV PATH=/usr/sbin:/usr/bin
ENTRYPOINT ["/usr/bin/tightwire"]
CMD ["up", "/etc/wireguard/wg0.conf", "--ports", "auto"]
