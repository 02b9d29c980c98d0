//! Credentials, and what keeps users apart.
