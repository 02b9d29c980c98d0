//! GPUs that go out of service and come back.
