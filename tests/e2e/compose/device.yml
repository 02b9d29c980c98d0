# Lets one container open devices that have no driver, so that a task's being denied them is Tender's doing.
services:
  agent-a:
    device_cgroup_rules: ["c 60:* r"]
