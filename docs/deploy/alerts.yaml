# Example rules for Prometheus. They expect one job named `quotamesh` that scrapes every node of one mesh.
groups:
  - name: quotamesh
    rules:
      - alert: QuotameshNodeDown
        expr: up{job="quotamesh"} == 0 or quotamesh_ready == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is down, or does not hold its share."
      - alert: QuotameshNoLease
        expr: quotamesh_lease_remaining_seconds == 0 and quotamesh_ready == 1
        for: 30s
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} reaches no leader, so its `stop` limits refuse."
      - alert: QuotameshLinkDown
        expr: quotamesh_peer_linked == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has no direct link to {{ $labels.peer }}."
      - alert: QuotameshDiskFilling
        expr: quotamesh_disk_available_bytes < 1e9 or predict_linear(quotamesh_disk_available_bytes[6h], 86400) < 0
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} will stop when its disk is full."
      - alert: QuotameshDiskBehind
        expr: quotamesh_journal_backlog > 100000
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "The disk of {{ $labels.instance }} cannot keep up; durable limits are slow, and will be refused."
      - alert: QuotameshManyRefusals
        expr: |
          sum by (limit) (rate(quotamesh_limit_refused_total[5m])) > 1
          and sum by (limit) (rate(quotamesh_limit_refused_total[5m]))
            > sum by (limit) (rate(quotamesh_limit_allowed_total[5m])) / 4
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.limit }} refuses over a fifth of its requests; the dashboard names the keys."
      - alert: QuotameshUnenforcedWhileCutOff
        expr: increase(quotamesh_limit_waived_cut_off_total[5m]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} is cut off from a peer, and lets requests pass {{ $labels.limit }} beyond its share."
      - alert: QuotameshNearMaxKeys
        expr: quotamesh_limit_live_keys / quotamesh_limit_max_keys > 0.9
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.limit }} will soon refuse new keys at {{ $labels.instance }}."
      - alert: QuotameshChangeStuck
        expr: max(quotamesh_change_waiting_nodes + quotamesh_edits_held + quotamesh_edit_conflicts) > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "A change of limits is not in force; the dashboard says what it waits for."
      - alert: QuotameshUsageIncomplete
        expr: quotamesh_usage_missing_nodes > 0
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} lacks a member's usage events, and no billing window closes without them."
      - alert: QuotameshQuotaNearlyUsed
        expr: max by (limit) (increase(quotamesh_limit_alerts_total[15m])) > 0
        labels: { severity: info }
        annotations:
          summary: "A key of {{ $labels.limit }} has reached a soft threshold; `quotamesh alerts` names it."
