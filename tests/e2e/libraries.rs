//! The client libraries and their example frameworks.
