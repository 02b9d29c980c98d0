//! Pulls, verifies, unpacks and caches OCI images.
