# A configuration of envoyproxy/ratelimit, for `quotamesh limits import --envoy ratelimit.yaml`.
domain: api
descriptors:
  - key: remote_address
    rate_limit:
      unit: hour
      requests_per_unit: 100
  - key: remote_address
    value: 192.0.2.7
    rate_limit:
      unlimited: true
  - key: api_key
    rate_limit:
      unit: day
      requests_per_unit: 5000
  - key: api_key
    value: trial-*
    rate_limit:
      unit: day
      requests_per_unit: 3
