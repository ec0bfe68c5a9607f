//! A directory to and from a compressed tar stream.
