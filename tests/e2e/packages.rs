//! Tender, installed outside the checkout.
