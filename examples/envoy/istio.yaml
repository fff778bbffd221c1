# kubectl apply -f istio.yaml
#
# Makes Istio's ingress gateway ask weirgate, whose pods are labelled `app: weirgate` in the namespace `default`.
# Give those `listen = ":8081"`, and the gateway's pod network as `trusted_proxies`.
apiVersion: v1
kind: Service
metadata: { name: weirgate, namespace: default }
spec:
  selector: { app: weirgate }
  ports:
    - { name: grpc, port: 8081 } # the name makes Istio speak HTTP/2 to it
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: { name: weirgate, namespace: istio-system }
spec:
  workloadSelector:
    labels: { istio: ingressgateway }
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: shop
            timeout: 0.25s
            failure_mode_deny: true
            status_on_error: { code: ServiceUnavailable }
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||weirgate.default.svc.cluster.local
                  authority: weirgate.default.svc.cluster.local
    - applyTo: VIRTUAL_HOST
      match:
        context: GATEWAY
      patch:
        operation: MERGE
        value:
          rate_limits:
            - actions:
                - remote_address: {}
                - request_headers: { header_name: ":path", descriptor_key: path }
