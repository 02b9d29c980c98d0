//! The cluster of deploy/docker-compose.yml.
