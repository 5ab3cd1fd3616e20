http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [quotamesh]
      service: app
  middlewares:
    quotamesh:
      forwardAuth:
        address: http://127.0.0.1:7400/v1/auth/api
        # Traefik then replaces X-Forwarded-For with the address that it sees.
        trustForwardHeader: false
        authResponseHeaders: [Quotamesh-Degraded]
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000
