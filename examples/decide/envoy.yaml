# envoy -c envoy.yaml
#
# ext_authz sends the request's own method and path, so set no path_prefix.
static_resources:
  listeners:
    - address:
        socket_address: { address: 0.0.0.0, port_value: 8000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                use_remote_address: true # appends the client to X-Forwarded-For
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: app }
                http_filters:
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      # Envoy takes weirgate's 503 for a failure. With failure_mode_allow, it would admit the request.
                      status_on_error: { code: ServiceUnavailable }
                      # List the headers that your policies read. Never X-Forwarded-Uri, -Method, -Host or
                      # X-Original-*: with those a client could describe another request than its own.
                      allowed_headers:
                        patterns:
                          - exact: x-forwarded-for
                          - exact: x-api-key
                          - exact: origin
                          - exact: access-control-request-method
                      http_service:
                        server_uri: { uri: "http://127.0.0.1:8080", cluster: weirgate, timeout: 1s }
                        authorization_response:
                          allowed_client_headers_on_success:
                            patterns:
                              - prefix: ratelimit
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: weirgate
      load_assignment:
        cluster_name: weirgate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8080 }
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
