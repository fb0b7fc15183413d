# Prometheus alert rules for kvtier. docs/operations.md says what to do about each.
groups:
  - name: kvtier
    rules:
      - alert: KvtierLinkSaturated
        expr: rate(kvtier_link_saturated_seconds_total[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Callers queue for {{ $labels.link }} {{ $value | humanizePercentage }} of the time."
      - alert: KvtierHoldingRequestsBack
        expr: kvtier_overload_level >= 2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A link stays saturated, so long loads or requests are held back (overload level {{ $value }})."
      - alert: KvtierSlotTimeouts
        expr: increase(kvtier_slot_timeouts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Some {{ $labels.length }} requests got no slot in time."
      - alert: KvtierGetsTimeOut
        expr: >-
          sum without (reason) (rate(kvtier_stopped_calls_total{call="get", reason=~"timeout|busy"}[5m]))
          / rate(kvtier_calls_total{call="get"}[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of gets reach their deadline or find no buffer."
      - alert: KvtierDamagedBlocks
        expr: increase(kvtier_damaged_blocks_total[15m]) + increase(kvtier_io_errors_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Blocks on {{ $labels.tier }} fail their checksum or meet I/O errors. They are served as misses."
      - alert: KvtierDriveOutOfService
        expr: kvtier_drive_in_service == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The SSD {{ with $labels.drive }}at {{ . }} {{ end }}is absent, hangs or keeps failing. It is tried until it answers."
      - alert: KvtierSharedTierOutOfService
        expr: kvtier_shared_in_service == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The shared tier's server cannot be reached or used. Local tiers serve, and hear of no purge."
      - alert: KvtierErasureFails
        expr: increase(kvtier_failed_erasures_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Purged or expired bytes are still in the store. They are not served."
      - alert: KvtierDroppingWrites
        expr: rate(kvtier_dropped_blocks_total{reason="busy"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tier }} cannot keep up with puts, and drops blocks."
      - alert: KvtierWriteBudgetSpent
        expr: kvtier_write_budget_available_bytes / kvtier_write_budget_burst_bytes < 0.05
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The write budget is spent, so flash admits only what the day's rate allows."
      - alert: KvtierMemoryPressure
        expr: kvtier_memory_pressure > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Memory is short ({{ $labels.sign }}). The host tier does not shrink by itself."
