# See docs/metrics.md. Cluster-wide series move between servers with a lease, so `max by` drops their
# instance, and an alert stays the same alert.

groups:
  - name: tender-processes
    rules:
      - alert: TenderTargetDown
        expr: up{job=~"tender-.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: check that it runs, and its --http."

      - alert: TenderClusterNotReported
        expr: absent(tender_cluster_reported == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No server describes the cluster, so most alerts are blind: check NATS, and scrape every server."

      - alert: TenderLeaseVacant
        expr: max by (lease) (tender_lease_held) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No server holds the lease {{ $labels.lease }}: check JetStream and the servers' logs."

      - alert: TenderAgentUnreachable
        expr: max by (agent) (tender_agent_state{state="unreachable"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Agent {{ $labels.agent }} is silent: start it, or if it is gone, run `tender forget`."

      - alert: TenderAgentNotRegistered
        expr: tender_agent_registered == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} runs, and no server answers it: its /healthz says why."

  - name: tender-gpus
    rules:
      - alert: TenderGpuOutOfService
        expr: max by (agent, uuid) (tender_gpu_healthy) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.agent }} is out of service: `tender gpus` says why."

      - alert: TenderGpuAllocatedButIdle
        expr: max by (agent, uuid) (tender_gpu_allocated_idle) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.agent }} is held and not computing: `tender tasks` says by whom."

      - alert: TenderGpusFreeWhileWorkWaits
        expr: >-
          max by (reason) (tender_waiting_gpus{reason!~"dependency|array_limit|limit|never_fits"}) > 0
          and on () max(tender_gpus{state="free"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPUs are free while work waits for them ({{ $labels.reason }}): run `tender why`."

  - name: tender-work
    rules:
      - alert: TenderWorkNeverFits
        expr: max(tender_waiting_tasks{reason="never_fits"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Work waits that no agent could ever run: `tender why` says what it lacks."

      - alert: TenderGuaranteeUnmet
        expr: >-
          max by (role) (tender_role_allocated{resource="gpus"}) < max by (role) (tender_role_guarantee{resource="gpus"})
          and max by (role) (tender_role_queued_tasks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Role {{ $labels.role }} has queued jobs and fewer GPUs than its guarantee: run `tender why`."

      - alert: TenderFrameworkHoards
        expr: max by (framework) (tender_framework_hoarding) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Framework {{ $labels.framework }} sits on its offers: it should decline them, or declare its demand."

      - alert: TenderLaunchesFail
        expr: >-
          sum by (reason) (increase(tender_task_ends_total{reason=~"isolation_failed|agent_error|container_failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Agents fail to set tasks up ({{ $labels.reason }}): run `tender doctor` on them."
