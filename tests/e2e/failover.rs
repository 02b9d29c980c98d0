//! Several servers that share leases.
