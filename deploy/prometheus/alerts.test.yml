# For `promtool test rules`: each alert is quiet at first, and then fires for the right thing alone.

rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tender-agent",instance="a"}', values: 0x60}
      - {series: 'up{job="tender-agent",instance="b"}', values: 1x60}
      - {series: 'up{job="other",instance="c"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenderTargetDown, eval_time: 1m}
      - alertname: TenderTargetDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: tender-agent, instance: a}
            exp_annotations:
              summary: "a cannot be scraped: check that it runs, and its --http."

  - interval: 1m
    input_series:
      - {series: 'tender_cluster_reported{instance="s1"}', values: 1x9 0x50}
      - {series: 'tender_cluster_reported{instance="s2"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenderClusterNotReported, eval_time: 9m}
      - alertname: TenderClusterNotReported
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No server describes the cluster, so most alerts are blind: check NATS, and scrape every server."

  - interval: 1m
    input_series:
      - {series: 'tender_lease_held{instance="s1",lease="batch"}', values: 1x9 0x50}
      - {series: 'tender_lease_held{instance="s2",lease="batch"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenderLeaseVacant, eval_time: 9m}
      - alertname: TenderLeaseVacant
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, lease: batch}
            exp_annotations:
              summary: "No server holds the lease batch: check JetStream and the servers' logs."

  - interval: 1m
    input_series:
      - {series: 'tender_agent_state{agent="a",state="unreachable"}', values: 1x60}
      - {series: 'tender_agent_state{agent="b",state="draining"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenderAgentUnreachable, eval_time: 1m}
      - alertname: TenderAgentUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "Agent a is silent: start it, or if it is gone, run `tender forget`."

  - interval: 1m
    input_series:
      - {series: 'tender_agent_registered{instance="a"}', values: 0x60}
      - {series: 'tender_agent_registered{instance="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenderAgentNotRegistered, eval_time: 1m}
      - alertname: TenderAgentNotRegistered
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The agent at a runs, and no server answers it: its /healthz says why."

  - interval: 1m
    input_series:
      - {series: 'tender_gpu_healthy{agent="a",uuid="GPU-0"}', values: 0x60}
      - {series: 'tender_gpu_healthy{agent="a",uuid="GPU-1"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenderGpuOutOfService, eval_time: 9m}
      - alertname: TenderGpuOutOfService
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, agent: a, uuid: GPU-0}
            exp_annotations:
              summary: "GPU-0 on a is out of service: `tender gpus` says why."

  - interval: 1m
    input_series:
      - {series: 'tender_gpu_allocated_idle{instance="s1",agent="a",uuid="GPU-0"}', values: 1x19 stale}
      - {series: 'tender_gpu_allocated_idle{instance="s2",agent="a",uuid="GPU-0"}', values: _x20 1x40}
    alert_rule_test:
      - {alertname: TenderGpuAllocatedButIdle, eval_time: 29m}
      - alertname: TenderGpuAllocatedButIdle
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, agent: a, uuid: GPU-0}
            exp_annotations:
              summary: "GPU-0 on a is held and not computing: `tender tasks` says by whom."

  - interval: 1m
    input_series:
      - {series: 'tender_waiting_gpus{reason="hold"}', values: 4x60}
      - {series: 'tender_waiting_gpus{reason="dependency"}', values: 4x60}
      - {series: 'tender_gpus{state="free"}', values: 0x19 2x40}
    alert_rule_test:
      - {alertname: TenderGpusFreeWhileWorkWaits, eval_time: 30m}
      - alertname: TenderGpusFreeWhileWorkWaits
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, reason: hold}
            exp_annotations:
              summary: "GPUs are free while work waits for them (hold): run `tender why`."

  - interval: 1m
    input_series:
      - {series: 'tender_waiting_tasks{reason="never_fits"}', values: 0x19 1x40}
    alert_rule_test:
      - {alertname: TenderWorkNeverFits, eval_time: 30m}
      - alertname: TenderWorkNeverFits
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: "Work waits that no agent could ever run: `tender why` says what it lacks."

  - interval: 1m
    input_series:
      - {series: 'tender_role_allocated{role="r",resource="gpus"}', values: 2x60}
      - {series: 'tender_role_guarantee{role="r",resource="gpus"}', values: 4x60}
      - {series: 'tender_role_queued_tasks{role="r"}', values: 0x19 3x40}
    alert_rule_test:
      - {alertname: TenderGuaranteeUnmet, eval_time: 30m}
      - alertname: TenderGuaranteeUnmet
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, role: r}
            exp_annotations:
              summary: "Role r has queued jobs and fewer GPUs than its guarantee: run `tender why`."

  - interval: 1m
    input_series:
      - {series: 'tender_framework_hoarding{framework="ann.f"}', values: 1x60}
      - {series: 'tender_framework_hoarding{framework="ann.g"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenderFrameworkHoards, eval_time: 14m}
      - alertname: TenderFrameworkHoards
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, framework: ann.f}
            exp_annotations:
              summary: "Framework ann.f sits on its offers: it should decline them, or declare its demand."

  - interval: 1m
    input_series:
      - {series: 'tender_task_ends_total{reason="isolation_failed"}', values: 0x19 1x40}
      - {series: 'tender_task_ends_total{reason="exit_code"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: TenderLaunchesFail, eval_time: 19m}
      - alertname: TenderLaunchesFail
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, reason: isolation_failed}
            exp_annotations:
              summary: "Agents fail to set tasks up (isolation_failed): run `tender doctor` on them."
