# traefik --entryPoints.web.address=:8000 --providers.file.filename=traefik-routes.yml
#
# Refusals reach the client whole. Traefik has no way to add the quota headers to admitted responses.
http:
  middlewares:
    weirgate:
      forwardAuth:
        address: http://127.0.0.1:8080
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
