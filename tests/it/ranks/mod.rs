//! Embedded ranks.
