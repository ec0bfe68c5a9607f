//! Errors as data: what failed, why, and what to do about it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::report::Finding;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Where several problems can be known at once, it holds them all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    problems: Vec<Problem>,
}

/// One reason for an [`Error`]. Its texts are safe to show on a terminal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Problem {
    /// The sort of problem.
    pub kind: ErrorKind,
    /// What could not be done, and to which path.
    pub what: String,
    /// Why not.
    pub cause: Option<String>,
    /// The flag or action that settles it.
    pub remedy: Option<String>,
    /// For [`ErrorKind::Inexact`], the difference that was not accepted.
    pub difference: Option<Finding>,
}

/// The sort of a [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A system call failed.
    System,
    /// An option is wrong, or one that is needed is missing.
    Argument,
    /// A mount can neither be saved nor built again.
    Unsupported,
    /// The image is damaged, incomplete or malformed.
    Image,
    /// The image is in a later format than this release reads.
    Version,
    /// The image asks for power over the host that was not allowed.
    NotAllowed,
    /// The input is larger than a limit.
    Limit,
    /// The result would not be exact, and that was required.
    Inexact,
    /// A signal ended the work, and it was undone.
    Interrupted,
    /// The command to run is not in the restored tree.
    CommandNotFound,
    /// It is there, but cannot be executed.
    CommandNotExecutable,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, what: impl Display) -> Self {
        Self { problems: vec![Problem { kind, what: what.to_string(), cause: None, remedy: None, difference: None }] }
    }

    pub(crate) fn inexact(difference: &Finding) -> Self {
        let mut error = Self::new(ErrorKind::Inexact, &difference.message);
        error.problems[0].difference = Some(difference.clone());
        error.remedy("leave out --strict to accept this difference")
    }

    pub(crate) fn cause(mut self, cause: impl Display) -> Self {
        self.problems.iter_mut().for_each(|problem| problem.cause = Some(cause.to_string()));
        self
    }

    /// Adds a remedy to each problem that has none of its own.
    pub(crate) fn remedy(mut self, remedy: impl Display) -> Self {
        for problem in &mut self.problems {
            problem.remedy.get_or_insert_with(|| remedy.to_string());
        }
        self
    }

    /// Fails with all of `errors` at once, if there are any.
    pub(crate) fn all(errors: impl IntoIterator<Item = Error>) -> Result<()> {
        let problems: Vec<_> = errors.into_iter().flat_map(|error| error.problems).collect();
        if problems.is_empty() { Ok(()) } else { Err(Self { problems }) }
    }

    /// The kind of the first problem.
    pub fn kind(&self) -> ErrorKind {
        self.problems.first().map_or(ErrorKind::System, |problem| problem.kind)
    }

    /// Every problem that was found.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

impl Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.what)?;
        self.cause.iter().try_for_each(|cause| write!(out, "\n  cause: {cause}"))?;
        self.remedy.iter().try_for_each(|remedy| write!(out, "\n  help: {remedy}"))
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Error {}

/// An error of a lower layer, which can explain why something larger failed.
pub(crate) trait Cause {
    fn explain(self, what: String) -> Error;
}

impl Cause for std::io::Error {
    fn explain(self, what: String) -> Error {
        let error = Error::new(ErrorKind::System, what).cause(&self);
        match self.raw_os_error() {
            Some(libc::EMFILE) => error.remedy("raise the limit on open files (ulimit -n)"),
            _ => error,
        }
    }
}

impl Cause for rustix::io::Errno {
    fn explain(self, what: String) -> Error {
        std::io::Error::from(self).explain(what)
    }
}

impl Cause for Error {
    fn explain(mut self, what: String) -> Error {
        for problem in &mut self.problems {
            let inner = std::mem::replace(&mut problem.what, what.clone());
            let parts = [Some(inner).filter(|inner| !inner.is_empty()), problem.cause.take()];
            problem.cause = Some(parts.into_iter().flatten().collect::<Vec<_>>().join(": "));
        }
        self
    }
}

pub(crate) trait Context<T> {
    /// Says what could not be done: "cannot" and then `action`.
    fn cannot<D: Display>(self, action: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Cause> Context<T> for Result<T, E> {
    fn cannot<D: Display>(self, action: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| cause.explain(format!("cannot {}", action())))
    }
}
