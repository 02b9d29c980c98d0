//! Tender's names, quantities, subjects, messages and codecs.
