# Alerts on the metrics of MARKERTRACE_LIVE. After a change, run: promtool test rules alerts_test.yml
groups:
  - name: markertrace
    rules:
      # Unknown closes are in neither part of the share. With fewer than 50 closes on either side, it is only noise.
      - alert: MarkertraceForcedShareJumped
        expr: |
          (
              sum by (model_name) (increase(markertrace_closes_total{verdict="forced"}[15m]))
            / (sum by (model_name) (increase(markertrace_closes_total{verdict!="unknown"}[15m])) >= 50)
          ) - (
              sum by (model_name) (increase(markertrace_closes_total{verdict="forced"}[6h] offset 15m))
            / (sum by (model_name) (increase(markertrace_closes_total{verdict!="unknown"}[6h] offset 15m)) >= 50)
          ) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The budget forces many more closes of {{ $labels.model_name }} than in the six hours before.
          description: Look for a lower budget, harder prompts or a changed chat template.

      # There is one alert for each code, so a code that you expect can be silenced alone.
      - alert: MarkertraceFaultFound
        expr: sum by (model_name, code) (increase(markertrace_findings_total{code!="post_stop_tail"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: An output of {{ $labels.model_name }} had the fault {{ $labels.code }}.
          description: To find the requests, run `markertrace analyze --logs` on the server's trace.

      - alert: MarkertraceRecordsDropped
        expr: sum by (model_name) (increase(markertrace_dropped_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The trace of {{ $labels.model_name }} is dropping records.
          description: Receipts will call those requests unknown. Check the disk, or whatever reads the log.

      # Without this, a server that can observe nothing would look like one that forces nothing.
      - alert: MarkertraceOutputsUnknown
        expr: |
          (
              sum by (model_name) (increase(markertrace_outputs_total{status="unknown"}[15m]))
            / sum by (model_name) (increase(markertrace_outputs_total[15m]))
          ) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of the outputs of {{ $labels.model_name }} have no verdict.
          description: Search the server's log for "markertrace:", or opt a request in and read its reasons.
