//! Tasks that flow while processes are killed.
