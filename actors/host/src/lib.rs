//! What a Tender agent does to a machine: cgroups, device rules, NVML and the launcher.
