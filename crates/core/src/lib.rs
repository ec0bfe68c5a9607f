//! Checkpoint and restore Linux mount namespaces.
