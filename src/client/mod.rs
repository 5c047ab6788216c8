//! Runs programs, on a cluster or inside this process.
