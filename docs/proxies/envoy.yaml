# envoy -c envoy.yaml
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 8080 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: edge
                # Without this, remote_address is whatever the client wrote in X-Forwarded-For.
                use_remote_address: true
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      # Leaves time to borrow from another region. At the default, 20 ms, the node never waits.
                      timeout: 1s
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: quotamesh }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: /complete }
                          route: { cluster: app }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions: [{ remote_address: {} }]
                                # Before the request: spend nothing, but refuse when the budget is gone.
                                - actions: [{ request_headers: { header_name: x-api-key, descriptor_key: tokens_of } }]
                                  hits_addend: { number: 0 }
                                # After the response: charge what the application says that it cost.
                                - actions: [{ request_headers: { header_name: x-api-key, descriptor_key: tokens_of } }]
                                  hits_addend: { format: "%RESP(x-tokens-used)%" }
                                  apply_on_stream_done: true
                        - match: { prefix: / }
                          route:
                            cluster: app
                            rate_limits:
                              - actions: [{ remote_address: {} }]
                              - actions: [{ request_headers: { header_name: x-api-key, descriptor_key: api_key } }]
  clusters:
    - name: quotamesh
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: quotamesh
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 7401 } } }
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9000 } } }
admin:
  address:
    socket_address: { address: 127.0.0.1, port_value: 9901 }
