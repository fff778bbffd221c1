# traefik --entryPoints.web.address=:8000 --providers.file.filename=traefik-routes.yml
# Behind a load balancer, add --entryPoints.web.forwardedHeaders.trustedIPs=ITS_NETWORK
#
# Refusals reach the client whole. Traefik has no way to add the quota headers to admitted responses.
http:
  middlewares:
    weirgate:
      chain:
        middlewares: [weirgate-clean, weirgate-ask]
    # A balancer passes these on from its clients, and trustForwardHeader would believe them.
    weirgate-clean:
      headers:
        customRequestHeaders:
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
          X-Forwarded-Host: ""
          X-Original-Method: ""
          X-Original-Uri: ""
          X-Original-Url: ""
    weirgate-ask:
      forwardAuth:
        address: http://127.0.0.1:8080
        # Or weirgate sees only the balancer's address.
        trustForwardHeader: true
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [weirgate]
      service: app
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
