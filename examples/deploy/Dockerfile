# From the repository's root:
#   docker build -f examples/deploy/Dockerfile -t weirgate:0.2.0 .
#   docker run -p 8080:8080 -v weirgate:/var/lib/weirgate weirgate:0.2.0 --upstream app:3000 --limit 100/min

FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --locked --path . --root /out && mkdir /out/state

# glibc and CA certificates, and no shell: use `weirgate admin` and `weirgate top`.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /out/bin/weirgate /usr/local/bin/weirgate
COPY --from=build --chown=65532:65532 /out/state /var/lib/weirgate
USER 65532:65532
# These override a settings file. The admin port stays on loopback, inside the container.
ENV WEIRGATE_LISTEN=0.0.0.0:8080 \
    WEIRGATE_METRICS__LISTEN=0.0.0.0:9464 \
    STATE_DIRECTORY=/var/lib/weirgate
VOLUME /var/lib/weirgate
EXPOSE 8080 9464
ENTRYPOINT ["/usr/local/bin/weirgate"]
