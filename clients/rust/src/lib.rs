//! Submit jobs to a Tender cluster, follow them, and write frameworks.
