//! Runs Tender's real cores on a simulated clock and network.
