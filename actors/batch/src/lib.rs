//! The framework behind tender run and tender submit.
