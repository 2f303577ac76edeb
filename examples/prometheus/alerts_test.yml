rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the forced share goes from 10% to 70% at 7h, for one model of four
    interval: 1m
    input_series:
      # Only the sum over a model's servers counts.
      - series: markertrace_closes_total{model_name="jumps", instance="a", verdict="forced"}
        values: 0+1x420 427+7x30
      - series: markertrace_closes_total{model_name="jumps", instance="b", verdict="sampled"}
        values: 0+9x420 3783+3x30
      - series: markertrace_closes_total{model_name="jumps", instance="b", verdict="unknown"}
        values: 0x420 100+100x30
      - series: markertrace_closes_total{model_name="always-high", verdict="forced"}
        values: 0+9x451
      - series: markertrace_closes_total{model_name="always-high", verdict="sampled"}
        values: 0+1x451
      - series: markertrace_closes_total{model_name="few-closes", verdict="forced"}
        values: 0x420 1+1x30
      - series: markertrace_closes_total{model_name="few-closes", verdict="sampled"}
        values: 0+1x420 420x30
      - series: markertrace_closes_total{model_name="busier", verdict="forced"}
        values: 0+1x420 430+10x30
      - series: markertrace_closes_total{model_name="busier", verdict="sampled"}
        values: 0+9x420 3870+90x30
    alert_rule_test:
      - alertname: MarkertraceForcedShareJumped
        eval_time: 7h
      - alertname: MarkertraceForcedShareJumped
        eval_time: 7h15m
        exp_alerts:
          - exp_labels: {model_name: jumps, severity: warning}
            exp_annotations:
              summary: The budget forces many more closes of jumps than in the six hours before.
              description: Look for a lower budget, harder prompts or a changed chat template.

  - name: one fault fires and then clears; a tail and a restart never do
    interval: 1m
    input_series:
      - series: markertrace_findings_total{model_name="m", code="force_lost"}
        values: 0x4 1x20
      - series: markertrace_findings_total{model_name="m", code="post_stop_tail"}
        values: 0+5x25
      - series: markertrace_findings_total{model_name="m", code="repeated_close"}
        values: 3x4 0x20
    alert_rule_test:
      - alertname: MarkertraceFaultFound
        eval_time: 4m
      - alertname: MarkertraceFaultFound
        eval_time: 5m
        exp_alerts:
          - exp_labels: {model_name: m, code: force_lost, severity: warning}
            exp_annotations:
              summary: An output of m had the fault force_lost.
              description: To find the requests, run `markertrace analyze --logs` on the server's trace.
      - alertname: MarkertraceFaultFound
        eval_time: 20m

  - name: one dropped record fires and then clears
    interval: 1m
    input_series:
      - series: markertrace_dropped_total{model_name="m"}
        values: 0x4 1x20
    alert_rule_test:
      - alertname: MarkertraceRecordsDropped
        eval_time: 4m
      - alertname: MarkertraceRecordsDropped
        eval_time: 5m
        exp_alerts:
          - exp_labels: {model_name: m, severity: warning}
            exp_annotations:
              summary: The trace of m is dropping records.
              description: Receipts will call those requests unknown. Check the disk, or whatever reads the log.
      - alertname: MarkertraceRecordsDropped
        eval_time: 20m

  - name: 10% unknown fires; 1% and an idle server do not
    interval: 1m
    input_series:
      - series: markertrace_outputs_total{model_name="blind", status="unknown"}
        values: 0+10x30
      - series: markertrace_outputs_total{model_name="blind", status="observed"}
        values: 0+90x30
      - series: markertrace_outputs_total{model_name="healthy", status="unknown"}
        values: 0+1x30
      - series: markertrace_outputs_total{model_name="healthy", status="observed"}
        values: 0+99x30
      - series: markertrace_outputs_total{model_name="idle", status="unknown"}
        values: 0x30
      - series: markertrace_outputs_total{model_name="idle", status="observed"}
        values: 0x30
    alert_rule_test:
      - alertname: MarkertraceOutputsUnknown
        eval_time: 10m
      - alertname: MarkertraceOutputsUnknown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model_name: blind, severity: warning}
            exp_annotations:
              summary: Over 5% of the outputs of blind have no verdict.
              description: Search the server's log for "markertrace:", or opt a request in and read its reasons.
