//! The error that ends retries.

use std::error::Error;
use std::fmt;

/// Return it from a handler, as the error or as its context, to park the message without retries.
#[derive(Debug)]
pub struct PermanentError(Box<dyn Error + Send + Sync>);

impl PermanentError {
    /// Takes a message, or another error with its source.
    pub fn new(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(error.into())
    }
}

impl fmt::Display for PermanentError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for PermanentError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}
