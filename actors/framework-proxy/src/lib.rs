//! The actors that keep each framework's session, demand and tasks.
