//! Tasks in container images.
