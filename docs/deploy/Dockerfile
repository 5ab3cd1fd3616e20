# From the repository's root:  docker build -f docs/deploy/Dockerfile -t quotamesh .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo install --locked --path node --root /built

FROM debian:bookworm-slim
# For an --alert-webhook, or an --admin address, with https.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /built/bin/quotamesh /usr/local/bin/
RUN install -d -o 7400 -g 7400 -m 700 /var/lib/quotamesh
USER 7400:7400
# Listening beyond loopback needs --tokens-file or --open-checks; without one the node says so and exits.
ENV QUOTAMESH_DATA_DIR=/var/lib/quotamesh/data \
    QUOTAMESH_HTTP=0.0.0.0:7400 \
    QUOTAMESH_GRPC=0.0.0.0:7401 \
    QUOTAMESH_ADMIN=0.0.0.0:7402 \
    QUOTAMESH_MESH=0.0.0.0:7403
VOLUME /var/lib/quotamesh
EXPOSE 7400 7401 7402 7403/udp
ENTRYPOINT ["quotamesh"]
CMD ["run"]
