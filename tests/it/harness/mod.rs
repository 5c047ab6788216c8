//! Starts real processes, and ends them.
