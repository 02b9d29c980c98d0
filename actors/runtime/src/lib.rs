//! What every Tender actor needs: the bus, mailbox pumps, the store, leases and trace context.
