//! The coordinator and its workers, through stock gRPC clients.
