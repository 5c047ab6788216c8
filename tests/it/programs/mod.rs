//! Programs, through the command line and the Rust client.
